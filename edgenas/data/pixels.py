"""Decoded images on disk, and the examples that refer to their rows."""

import math
import os
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np

from edgenas.core.errors import EdgenasError
from edgenas.core.records import ImageSize
from edgenas.data.targets import Targets
from edgenas.runner.images import ImageTransform, ResizeMode, create_transform


class PixelFormat(NamedTuple):
    """The size that images are resized to, and the method."""

    size: ImageSize
    resize_mode: ResizeMode = "stretch"

    def create_transforms(self, original_sizes: np.ndarray) -> list[ImageTransform]:
        """Return a transform for every (height, width) row of `original_sizes`."""
        return [
            create_transform(original_size, self.size, self.resize_mode)
            for original_size in original_sizes.tolist()
        ]


class PixelFile:
    """A headerless file of HWC images or feature maps, indexed by an array of rows.

    The file is read, not memory-mapped, because mapped pages count towards the memory budget.
    """

    def __init__(
        self, path: Path, size: ImageSize, channels: int = 3, dtype: str = "uint8"
    ) -> None:
        self.path, self.dtype = path, np.dtype(dtype)
        self._row_bytes = channels * math.prod(size) * self.dtype.itemsize
        self.nbytes = path.stat().st_size
        self.shape = (self.nbytes // self._row_bytes, *size, channels)

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        images = np.empty((len(rows), *self.shape[1:]), self.dtype)
        buffer, row_bytes = images.reshape(-1).view(np.uint8).data, self._row_bytes
        # A range of consecutive rows takes one read.
        range_starts = np.flatnonzero(np.diff(rows, prepend=-2) != 1).tolist()
        with self.path.open("rb", buffering=0) as file:
            for start, end in pairwise([*range_starts, len(rows)]):
                unread = buffer[start * row_bytes : end * row_bytes]
                offset = int(rows[start]) * row_bytes
                # Linux reads at most 2 GiB per call, so only a count of 0 means end of file.
                while (read_bytes := os.preadv(file.fileno(), [unread], offset)) < len(unread):
                    if not read_bytes:
                        raise self._create_truncation_error(int(rows[end - 1]) + 1)
                    unread, offset = unread[read_bytes:], offset + read_bytes
        return images

    def require_rows(self, row_count: int) -> None:
        """Raise EdgenasError if the file had fewer than `row_count` rows when it was opened."""
        if self.shape[0] < row_count:
            raise self._create_truncation_error(row_count)

    def _create_truncation_error(self, row_count: int) -> EdgenasError:
        return EdgenasError(
            f"The cache file {self.path} is truncated: it has {self.path.stat().st_size:,} bytes, "
            f"and {row_count:,} images need {row_count * self._row_bytes:,}. Delete the directory "
            f"{self.path.parent} and run the command again."
        )


@dataclass(frozen=True)
class Examples:
    """Rows of an NHWC array. `rows`, `targets` and `original_sizes` have one entry per example."""

    pixels: PixelFile | np.ndarray
    rows: np.ndarray
    targets: Targets
    original_sizes: np.ndarray | None = None
    """N x 2: the upright height and width before resizing. None if nothing was resized."""
    resize_mode: ResizeMode = "stretch"

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def labels(self) -> np.ndarray:
        return self.targets.labels

    def select(self, indices: np.ndarray | slice) -> "Examples":
        """Return the examples at `indices`, backed by the same `pixels` object."""
        if isinstance(indices, slice):
            indices = np.arange(*indices.indices(len(self)))
        return replace(
            self,
            rows=self.rows[indices],
            targets=self.targets.select(indices),
            original_sizes=None if self.original_sizes is None else self.original_sizes[indices],
        )

    def get_transforms(self, indices: np.ndarray | slice) -> list[ImageTransform]:
        """Return the transform from the original image to the pixels of each indexed example."""
        size = self.pixels.shape[1], self.pixels.shape[2]
        original_sizes = self.original_sizes
        if original_sizes is None:
            original_sizes = np.broadcast_to(size, (len(self), 2))
        return PixelFormat(size, self.resize_mode).create_transforms(original_sizes[indices])

    def sample_pixels(self, count: int) -> np.ndarray:
        """Return the pixels of about `count` examples.

        Examples are sorted by class, so a constant stride gives a stratified sample.
        """
        return self.pixels[self.rows[:: max(1, len(self) // max(count, 1))]]


def compute_class_weights(labels: np.ndarray, exponent: float = 1.0) -> np.ndarray:
    """Return every label's class frequency to the power of -`exponent`, scaled to a mean of 1."""
    weights = np.bincount(labels)[labels].astype(float) ** -exponent
    return weights / weights.mean()
