"""Batch sampling, and loading of batches onto the training device without worker processes."""

import functools

import numpy as np
import torch
from torch import Tensor

from edgenas.data.pixels import Examples, PixelFile

_COPY_CHUNK_BYTES = 2**23
# On the CPU, reading a larger file into memory takes longer than most trainings gain from it.
_MAX_RESIDENT_CPU_BYTES = 2**30


class BatchSampler:
    """Maps a step to a full batch of example indices, reshuffled in every epoch.

    A batch that crosses an epoch boundary takes the rest of one epoch and the start of the next.
    """

    def __init__(self, count: int, batch_size: int, seed: int) -> None:
        self._example_count, self._batch_size = count, batch_size
        self._get_permutation = functools.lru_cache(2)(
            lambda epoch: np.random.default_rng([seed, epoch]).permutation(count)
        )

    def get_indices(self, step: int) -> np.ndarray:
        epoch, start = divmod(step * self._batch_size, self._example_count)
        indices = self._get_permutation(epoch)[start : start + self._batch_size]
        while len(indices) < self._batch_size:
            epoch += 1
            next_indices = self._get_permutation(epoch)[: self._batch_size - len(indices)]
            indices = np.concatenate([indices, next_indices])
        return indices


class BatchLoader:
    """Gathers batches from pixels that are resident on `device`, or else from their file."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        # Keyed by id(pixels). The reference to the pixels prevents the reuse of that id.
        self._resident: dict[int, tuple[object, Tensor]] = {}

    def keep_resident(self, examples: Examples, max_bytes: float) -> None:
        """Copy all of `examples.pixels` to the device, unless they exceed `max_bytes`."""
        pixels = examples.pixels
        if self.device.type == "cpu":
            max_bytes = min(max_bytes, _MAX_RESIDENT_CPU_BYTES)
        if self.is_resident(examples) or pixels.nbytes > max_bytes:
            return
        if isinstance(pixels, PixelFile):  # a missing row would later fail a device-side assertion
            pixels.require_rows(int(examples.rows.max(initial=-1)) + 1)
        dtype = getattr(torch, pixels.dtype.name)
        resident = torch.empty(pixels.shape, dtype=dtype, device=self.device)
        chunk_count = -(-pixels.nbytes // _COPY_CHUNK_BYTES)
        for rows in np.array_split(np.arange(len(resident)), min(chunk_count, len(resident))):
            resident[rows[0] : rows[-1] + 1] = torch.from_numpy(pixels[rows])
        self._resident[id(pixels)] = pixels, resident

    def is_resident(self, examples: Examples) -> bool:
        return id(examples.pixels) in self._resident

    def release(self) -> None:
        """Free all resident pixels. Later batches are read from their files."""
        self._resident.clear()

    def load_pixels(self, examples: Examples, indices: np.ndarray) -> Tensor:
        """Return the NHWC pixels of the examples at `indices`, on the device."""
        rows = examples.rows[indices]
        if not self.is_resident(examples):
            return self.send(examples.pixels[rows])
        _, resident = self._resident[id(examples.pixels)]
        return resident.index_select(0, self.send(rows))

    def send(self, array: np.ndarray) -> Tensor:
        """Return `array` as a tensor on the device, without blocking on the copy."""
        tensor = torch.from_numpy(array)
        if self.device.type == "cpu":
            return tensor
        # Only a copy from pinned memory is asynchronous.
        return tensor.pin_memory().to(self.device, non_blocking=True)


def to_network_input(pixels: Tensor) -> Tensor:
    """Convert uint8 NHWC to float NCHW in 0..1. The memory format stays channels-last."""
    return pixels.permute(0, 3, 1, 2).float().div_(255)
