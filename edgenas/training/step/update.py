"""Computes one optimizer update from one logical batch, under a step plan."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from edgenas.core.records import Amp, StepPlan
from edgenas.training.step.checkpointing import checkpoint_blocks
from edgenas.training.step.footprint import Workload
from edgenas.training.step.plan import autocast


class Updater:
    """Accumulates gradients over micro-batches, and steps the optimizers.

    It never synchronizes with the device, provided that the optimizers handle loss scaling.
    """

    def __init__(
        self, workload: Workload, optimizers: Sequence[torch.optim.Optimizer], device: str, amp: Amp
    ) -> None:
        self._workload, self._optimizers, self._device = workload, optimizers, device
        self._batch_norms = [
            module for module in workload.model.modules() if isinstance(module, nn.BatchNorm2d)
        ]
        self.scaler = torch.amp.GradScaler(device, enabled=amp == "fp16")

    def apply_update(self, plan: StepPlan, batch: Sequence[Tensor]) -> Tensor:
        """Apply one update under `plan`, and return the mean loss of `batch`."""
        batch_size = len(batch[0])
        micro_batch_count = math.ceil(batch_size / plan.micro_batch_size)
        total_loss = torch.zeros((), device=self._device)
        blocks = self._workload.blocks[: plan.checkpointed_blocks]
        with checkpoint_blocks(blocks), self._rescale_batch_norm_momentum(micro_batch_count):
            chunks = (tensor.tensor_split(micro_batch_count) for tensor in batch)
            for micro_batch in zip(*chunks, strict=True):
                with autocast(self._device, plan.amp):
                    loss = self._workload.loss_fn(*micro_batch) * (len(micro_batch[0]) / batch_size)
                self.scaler.scale(loss).backward()
                total_loss += loss.detach()
        for optimizer in self._optimizers:
            self.scaler.step(optimizer)
            optimizer.zero_grad()
        self.scaler.update()
        return total_loss

    def discard_failed_update(self) -> None:
        """Clear the gradients and the loss scaler's per-step state after an update has raised."""
        for optimizer in self._optimizers:
            optimizer.zero_grad()
            for name in ("grad_scale", "found_inf"):  # the scaler sets these during its step
                vars(optimizer).pop(name, None)
        # GradScaler has no method that resets its record of which optimizers have stepped.
        failed_scaler = self.scaler
        self.scaler = torch.amp.GradScaler(self._device, enabled=failed_scaler.is_enabled())
        self.scaler.load_state_dict(failed_scaler.state_dict())

    @contextmanager
    def _rescale_batch_norm_momentum(self, micro_batch_count: int) -> Iterator[None]:
        """Make the running statistics decay by as much per step as with an unsplit batch."""
        norms = self._batch_norms if micro_batch_count > 1 else []
        momenta = [(norm, norm.momentum) for norm in norms if norm.momentum is not None]
        for norm, momentum in momenta:
            norm.momentum = 1 - (1 - momentum) ** (1 / micro_batch_count)
        try:
            yield
        finally:
            for norm, momentum in momenta:
                norm.momentum = momentum
