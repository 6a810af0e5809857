"""Batch augmentation in two phases: sample the parameters, then apply them.

The parameters are sampled for a whole batch and can be applied to any slice of it. The result for
an image is therefore independent of the micro-batch size, and can be computed in a CUDA graph.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from edgenas.core.records import ImageSize

_FILL_VALUE = 128
# Positions on axis 1 of `AugmentationParams.indices`.
_SOURCE_LINE, _ERASED_LINE, _OUTSIDE_LINE = range(3)


class AxisMapping(NamedTuple):
    """Maps an output pixel index to its source along one axis, for every image of a batch.

    source = round(start + step * output) + shift. Every field is N x 1, or a scalar.
    """

    length: int
    start: np.ndarray | float
    step: np.ndarray | float
    shift: np.ndarray
    is_mirrored: np.ndarray | bool = False
    """Whether the source image is flipped before it is indexed."""

    def transform_intervals(self, intervals: np.ndarray) -> np.ndarray:
        """Map N x K x 2 (low, high) source coordinates to clipped output coordinates."""
        edges = intervals.reshape(len(intervals), -1)
        edges = np.where(self.is_mirrored, self.length - edges, edges)
        # The center of the pixel with index i is at coordinate i + 0.5.
        edges = (edges - 0.5 - self.shift - self.start) / self.step + 0.5
        return np.sort(edges.reshape(intervals.shape), axis=-1).clip(0, self.length)


class AugmentationParams(NamedTuple):
    """The sampled augmentation of a batch of N images."""

    indices: np.ndarray
    """The input of `augment_images`: int64, N x lines x (height + width).

    A line has an entry for every output row, then for every output column. Line 0 holds their
    source indices. Line 1, if present, marks the erased patch. Line 2, if present, marks those
    whose source is outside the image.
    """
    vertical: AxisMapping
    horizontal: AxisMapping

    def transform_boxes(self, boxes: np.ndarray) -> np.ndarray:
        """Return N x K x 4 `boxes` as float32, moved as `augment_images` moves the pixels.

        A box is x1, y1, x2, y2 in input pixels. It is clipped to the image, so a box that leaves
        the image has zero area. Erasing changes no box. Sample with `reflect_borders=False`,
        because a reflected border contains copies of objects that have no box.
        """
        result = np.empty(boxes.shape, np.float32)
        result[..., 0::2] = self.horizontal.transform_intervals(boxes[..., 0::2])
        result[..., 1::2] = self.vertical.transform_intervals(boxes[..., 1::2])
        return result


@dataclass(frozen=True)
class Augmentation:
    """The ranges of the random transformations. Lengths are fractions of each image side."""

    shift: float = 0.0
    """The maximum translation."""
    mirror: bool = False
    """Whether to flip horizontally, with probability 0.5."""
    erase: float = 0.0
    """The side of a patch that is filled with gray."""
    zoom: float = 0.0
    """The maximum length that a crop removes before it is stretched back to the image size."""

    def sample(
        self, count: int, size: ImageSize, rng: np.random.Generator, reflect_borders: bool = True
    ) -> AugmentationParams:
        """Sample the parameters for `count` images of `size`.

        Output pixels whose source is outside the image are reflected at the border if
        `reflect_borders`, and otherwise filled. Both modes make the same draws from `rng`.
        """
        height, width = size
        crops = rng.uniform(-self.zoom / 3, self.zoom, (count, 1)) if self.zoom else None
        vertical, rows = self._sample_axis(count, height, crops, rng)
        horizontal, columns = self._sample_axis(count, width, crops, rng)
        if self.mirror:
            is_mirrored = rng.random((count, 1)) < 0.5
            horizontal = horizontal._replace(is_mirrored=is_mirrored)
            columns = np.where(is_mirrored, width - 1 - columns, columns)
        lines = [np.hstack([_reflect_indices(rows, height), _reflect_indices(columns, width)])]
        if self.erase:
            lines.append(np.hstack([self._sample_erased(count, length, rng) for length in size]))
        if not reflect_borders:
            if not self.erase:
                lines.append(np.zeros_like(lines[_SOURCE_LINE]))
            lines.append(np.hstack([rows, columns]) != lines[_SOURCE_LINE])
        return AugmentationParams(np.stack(lines, axis=1), vertical, horizontal)

    def _sample_axis(
        self, count: int, length: int, crops: np.ndarray | None, rng: np.random.Generator
    ) -> tuple[AxisMapping, np.ndarray]:
        """Return the mapping, and its `count` x `length` source indices before reflection."""
        start: np.ndarray | float = 0.0
        step: np.ndarray | float = 1.0
        sources = np.arange(length)
        if crops is not None:
            removed_fraction = crops + rng.uniform(-self.zoom / 4, self.zoom / 4, (count, 1))
            start, step = rng.random((count, 1)) * removed_fraction * length, 1 - removed_fraction
            sources = np.rint(start + step * sources).astype(np.int64)
        max_shift = round(length * self.shift)
        shift = rng.integers(-max_shift, max_shift + 1, (count, 1))
        return AxisMapping(length, start, step, shift), sources + shift

    def _sample_erased(self, count: int, length: int, rng: np.random.Generator) -> np.ndarray:
        """Return a `count` x `length` mask of the erased patch along one axis."""
        offsets = np.arange(length) - rng.integers(length, size=(count, 1))
        return (-length * self.erase / 2 <= offsets) & (offsets < length * self.erase / 2)


def _reflect_indices(indices: np.ndarray, length: int) -> np.ndarray:
    return length - 1 - abs(length - 1 - abs(indices))


def mirror_images(pixels: Tensor) -> Tensor:
    """Flip NHWC images horizontally."""
    return pixels.flip(2)


def zoom_images(pixels: Tensor, zoom: float) -> Tensor:
    """Crop the central 1 - `zoom` of each side of NHWC images, and stretch it to the full size."""
    for axis, length in enumerate(pixels.shape[1:3], 1):
        sources = torch.arange(length, device=pixels.device) * (1 - zoom) + zoom * (length - 1) / 2
        pixels = pixels.index_select(axis, sources.round().long())
    return pixels


def augment_images(pixels: Tensor, indices: Tensor) -> Tensor:
    """Apply `AugmentationParams.indices` to uint8 NHWC `pixels`, with a single gather."""
    count, height, width, channels = pixels.shape
    rows, columns = indices[:, :, :height, None], indices[:, :, None, height:]
    first_rows = torch.arange(0, count * height, height, device=pixels.device)[:, None, None]
    sources = (first_rows + rows[:, _SOURCE_LINE]) * width + columns[:, _SOURCE_LINE]
    result = pixels.reshape(-1, channels).index_select(0, sources.view(-1)).view_as(pixels)
    line_count = indices.shape[1]
    if line_count > _ERASED_LINE:
        is_filled = rows[:, _ERASED_LINE].bool() & columns[:, _ERASED_LINE].bool()
        if line_count > _OUTSIDE_LINE:
            is_filled |= rows[:, _OUTSIDE_LINE].bool() | columns[:, _OUTSIDE_LINE].bool()
        result.masked_fill_(is_filled[..., None], _FILL_VALUE)
    return result
