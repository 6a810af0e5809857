"""Restores the training state after a step that failed partway through."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn


class Rollback:
    """Holds a snapshot of the weights, the batch-norm statistics and the optimizers' state.

    Those tensors must be updated in place, as torch's own layers and optimizers do.
    """

    def __init__(self, model: nn.Module, optimizers: Sequence[torch.optim.Optimizer]) -> None:
        self._model, self._optimizers = model, optimizers
        self._snapshots: list[tuple[list[Tensor], Tensor]] = []
        """For each device and dtype, flat views of the tensors and a buffer for their values."""
        self._stateful_parameters: list[set[Tensor]] | None = None
        """For each optimizer, the parameters that had state when the buffers were allocated."""

    @contextmanager
    def rollback_on_error(self) -> Iterator[None]:
        """Take a snapshot, and restore it if the context's body raises."""
        if self._needs_allocation():
            self._allocate_snapshots()
        for views, snapshot in self._snapshots:
            torch.cat(views, out=snapshot)  # one copy per tensor would slow down small networks
        try:
            yield
        except BaseException:
            self._restore_snapshots()
            raise

    def _needs_allocation(self) -> bool:
        return self._stateful_parameters is None or any(
            len(optimizer.state) != len(parameters)
            for optimizer, parameters in zip(
                self._optimizers, self._stateful_parameters, strict=True
            )
        )

    def _allocate_snapshots(self) -> None:
        optimizer_tensors = [
            value
            for optimizer in self._optimizers
            for state in optimizer.state.values()
            for value in state.values()
            if isinstance(value, Tensor)
        ]
        views_by_type = defaultdict(list)
        for tensor in (*self._model.parameters(), *self._model.buffers(), *optimizer_tensors):
            view = tensor.detach().as_strided((tensor.numel(),), (1,))
            views_by_type[tensor.device, tensor.dtype].append(view)
        self._snapshots.clear()  # free the old buffers before allocating the new ones
        self._snapshots = [
            (views, views[0].new_empty(sum(map(len, views)))) for views in views_by_type.values()
        ]
        self._stateful_parameters = [set(optimizer.state) for optimizer in self._optimizers]

    def _restore_snapshots(self) -> None:
        for views, snapshot in self._snapshots:
            for view, values in zip(views, snapshot.split(list(map(len, views))), strict=True):
                view.copy_(values)
        stateful_parameters = self._stateful_parameters or ()
        for optimizer, parameters in zip(self._optimizers, stateful_parameters, strict=True):
            for parameter in set(optimizer.state) - parameters:
                del optimizer.state[parameter]
