"""Predicts the memory of a training step from a forward pass over a small sample."""

import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from edgenas.core.records import Amp
from edgenas.training.step.checkpointing import preserve_buffers
from edgenas.training.step.plan import autocast

# A layer's backward pass holds its output gradient, its input gradient and a workspace.
_WORKING_TENSOR_COUNT = 3
# Heap fragmentation was measured as a fraction of the saved activations, plus a few tensors.
_FRAGMENTATION_FRACTION, _FRAGMENTATION_TENSOR_COUNT = 0.3, 7
# Gradients, two moments, the rollback copies, and the copies made to save a checkpoint.
_WEIGHT_COPY_COUNT = 9
_PERSISTENT_WEIGHT_COPY_COUNT = 3
_OUTSIDE_BLOCKS = -1


class Workload(NamedTuple):
    """A model and its loss, in the form that `StepRunner` trains."""

    model: nn.Module
    blocks: Sequence[nn.Module]
    """The submodules that may be checkpointed, in execution order."""
    loss_fn: Callable[..., Tensor]
    """Takes one slice of each tensor of a batch, and returns the mean loss of that slice."""
    sample: Sequence[Tensor]
    """A batch of two examples with arbitrary values. Its images may be cropped."""
    sample_pixel_fraction: float = 1.0
    """The pixel count of an example in `sample`, divided by that of a real example."""


@dataclass(frozen=True)
class Footprint:
    """A step's bytes and multiply-adds. All are per example, unless documented otherwise."""

    amp: Amp
    input_bytes: Sequence[float]
    """For each block, the size of its input, which is saved even if the block is checkpointed."""
    inner_bytes: Sequence[float]
    """For each block, the size of the other tensors that it saves for the backward pass."""
    outside_bytes: float
    """The size of the tensors that are saved outside all blocks."""
    max_tensor_bytes: float
    example_bytes: float
    macs: float
    total_weight_bytes: int
    """The size of the model's parameters, which does not depend on the batch."""
    has_batch_norm: bool
    im2col_bytes: float = 0.0
    """The copy of a layer's input patches that a CPU without 16-bit convolutions makes."""

    @property
    def working_bytes(self) -> float:
        """The temporary memory of one layer."""
        return _WORKING_TENSOR_COUNT * self.max_tensor_bytes + self.im2col_bytes

    @property
    def fragmentation_bytes(self) -> float:
        """The freed memory that the allocator retains, unless it is forced to release it."""
        saved_bytes = sum(self.input_bytes) + sum(self.inner_bytes)
        return (
            _FRAGMENTATION_FRACTION * saved_bytes
            + _FRAGMENTATION_TENSOR_COUNT * self.max_tensor_bytes
        )

    @property
    def persistent_bytes(self) -> int:
        """The part of `compute_fixed_bytes` that stays allocated between steps."""
        return _PERSISTENT_WEIGHT_COPY_COUNT * self.total_weight_bytes

    def compute_fixed_bytes(self, batch_size: int) -> float:
        """Return a whole batch's memory that no plan can reduce, excluding the weights."""
        return _WEIGHT_COPY_COUNT * self.total_weight_bytes + 2 * batch_size * self.example_bytes

    def compute_peak_bytes(self) -> list[float]:
        """Return the peak activation memory with the first 0, 1, 2... blocks checkpointed.

        The first blocks are the best to checkpoint: when they recompute, all later activations
        have been freed.
        """
        cumulative_input_bytes = accumulate(self.input_bytes)
        recomputation_bytes = map(sum, zip(cumulative_input_bytes, self.inner_bytes, strict=True))
        recomputation_peaks = accumulate(recomputation_bytes, max, initial=0.0)
        forward_peaks = accumulate(
            (-block_bytes for block_bytes in self.inner_bytes),
            initial=sum(self.input_bytes) + sum(self.inner_bytes),
        )
        return [
            max(peaks) + self.outside_bytes + self.working_bytes
            for peaks in zip(forward_peaks, recomputation_peaks, strict=True)
        ]


def measure_footprint(workload: Workload, device: str, amp: Amp) -> Footprint:
    """Run the loss on the workload's sample, without changing any weights or statistics."""
    model, blocks, loss_fn, sample, sample_pixel_fraction = workload
    counter = _ActivationCounter(model, len(blocks))
    with ExitStack() as stack:
        for index, block in enumerate(blocks):
            stack.enter_context(block.register_forward_pre_hook(counter.create_entry_hook(index)))
            stack.enter_context(block.register_forward_hook(counter.exit_block))
        for layer in model.modules():
            if isinstance(layer, nn.Conv2d | nn.Linear):
                stack.enter_context(layer.register_forward_hook(counter.count_macs))
        stack.enter_context(preserve_buffers(model))
        stack.enter_context(
            torch.autograd.graph.saved_tensors_hooks(counter.count_saved_tensor, lambda x: x)
        )
        with torch.enable_grad(), autocast(device, amp):
            loss_fn(*(tensor.to(device) for tensor in sample))
    scale = 1 / (len(sample[0]) * sample_pixel_fraction)
    is_emulated = (
        device == "cpu" and amp != "off" and torch.backends.cpu.get_cpu_capability() != "AVX512"
    )
    return Footprint(
        amp=amp,
        input_bytes=[scale * block_bytes for block_bytes in counter.input_bytes],
        inner_bytes=[scale * block_bytes for block_bytes in counter.saved_bytes[:-1]],
        outside_bytes=scale * counter.saved_bytes[_OUTSIDE_BLOCKS],
        max_tensor_bytes=scale * counter.max_tensor_bytes,
        example_bytes=scale * sum(tensor.nbytes for tensor in sample),
        macs=scale * counter.macs,
        total_weight_bytes=sum(weight.nbytes for weight in model.parameters()),
        has_batch_norm=any(isinstance(module, nn.BatchNorm2d) for module in model.modules()),
        im2col_bytes=scale * counter.im2col_bytes if is_emulated else 0.0,
    )


class _ActivationCounter:
    """Hooks that count each activation's storage once, without keeping the storage alive."""

    def __init__(self, model: nn.Module, block_count: int) -> None:
        self.input_bytes = [0] * block_count
        self.saved_bytes = [0] * (block_count + 1)
        """By block index. The last element is for tensors that are saved outside all blocks."""
        self.max_tensor_bytes = self.im2col_bytes = self.macs = 0
        self._block_index = _OUTSIDE_BLOCKS
        self._owners: weakref.WeakKeyDictionary[Any, int | None] = weakref.WeakKeyDictionary()
        """For each storage, its index in `saved_bytes`, or None if it is a block's input."""
        # Casts and transposes of weights do not grow with the batch size.
        self._weight_shapes = {
            tuple(sorted(weight.shape)) for weight in model.state_dict().values()
        }

    def count_saved_tensor(self, tensor: Tensor) -> None:
        storage = tensor.untyped_storage()
        if storage not in self._owners and tuple(sorted(tensor.shape)) not in self._weight_shapes:
            self._owners[storage] = self._block_index
            self.saved_bytes[self._block_index] += storage.nbytes()
            self.max_tensor_bytes = max(self.max_tensor_bytes, storage.nbytes())

    def create_entry_hook(self, index: int) -> Callable[[nn.Module, tuple[Any, ...]], None]:
        def enter_block(block: nn.Module, inputs: tuple[Any, ...]) -> None:
            self._block_index = index
            for storage in (x.untyped_storage() for x in inputs if isinstance(x, Tensor)):
                if storage in self._owners:
                    if (owner := self._owners[storage]) is None:  # an earlier block's input too
                        continue
                    self.saved_bytes[owner] -= storage.nbytes()
                self._owners[storage] = None
                self.input_bytes[index] += storage.nbytes()
                self.max_tensor_bytes = max(self.max_tensor_bytes, storage.nbytes())

        return enter_block

    def exit_block(self, *_: object) -> None:
        self._block_index = _OUTSIDE_BLOCKS

    def count_macs(self, layer: Any, inputs: object, output: Tensor) -> None:
        self.macs += output.numel() * layer.weight[0].numel()
        self.max_tensor_bytes = max(self.max_tensor_bytes, output.nbytes)
        patch_bytes = output.nbytes // len(layer.weight) * layer.weight[0].numel()
        self.im2col_bytes = max(self.im2col_bytes, patch_bytes)
