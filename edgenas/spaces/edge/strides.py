"""Repairs an edge network's downsampling so that its stages have the required output strides."""

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple, get_args

from edgenas.core.errors import EdgenasError
from edgenas.spaces.edge.spec import Downsampling


class StrideLayout(NamedTuple):
    """The gene values that set a network's strides."""

    stem_stride: int
    downsampling: tuple[Downsampling, ...]
    """One entry for each stage."""


class StrideConstraint:
    """Accepts layouts that have a stage at each of `output_strides`, and end at the largest."""

    def __init__(
        self, output_strides: Sequence[int], stem_strides: Sequence[int], max_stage_count: int
    ) -> None:
        """Raises EdgenasError if no layout has all of `output_strides`."""
        self._output_strides, self._max_stride = set(output_strides), max(output_strides)
        self._layouts = [
            StrideLayout(stem_stride, downsampling)
            for stem_stride in stem_strides
            for count in range(1, max_stage_count + 1)
            for downsampling in itertools.product(get_args(Downsampling), repeat=count)
            if stem_stride << (count - downsampling.count("none")) == self._max_stride
        ]
        self._get_valid_layouts = functools.cache(self._list_valid_layouts)
        self.repair_layout = functools.lru_cache(2**14)(self._find_nearest_layout)
        # Block types do not affect feasibility, since strided convolutions skip no stride.
        valid_layouts = self._get_valid_layouts((True,) * max_stage_count)
        self.stem_strides = sorted({layout.stem_stride for layout in valid_layouts})
        """The stem strides with which the constraint can be met."""
        if not self.stem_strides:
            raise EdgenasError(
                f"--space edge has no network with output strides {sorted(self._output_strides)}: "
                f"at this image size, strides are powers of 2 from {min(stem_strides)} to "
                f"{max(stem_strides) << max_stage_count}, and the largest is at most "
                f"{1 << max_stage_count} times the smallest. Change --image-size or --space."
            )

    def _list_valid_layouts(self, is_plain: tuple[bool, ...]) -> list[StrideLayout]:
        return [
            layout
            for layout in self._layouts
            if self._output_strides.issubset(_list_stage_strides(layout, is_plain))
        ]

    def _find_nearest_layout(
        self, layout: StrideLayout, is_plain: tuple[bool, ...]
    ) -> StrideLayout:
        """Return the valid layout nearest to `layout`. `is_plain` covers every possible stage."""
        valid_layouts = self._get_valid_layouts(is_plain)
        return min(valid_layouts, key=functools.partial(_compute_edit_distance, layout))


def _list_stage_strides(layout: StrideLayout, is_plain: Sequence[bool]) -> list[int]:
    """Return the output strides of the stem and each stage, as `EdgeSpec` builds them."""
    strides = [layout.stem_stride]
    for method, follows_plain in zip(layout.downsampling, (True, *is_plain), strict=False):
        stride = strides[-1] if method == "none" else 2 * strides[-1]
        if method == "pool" and follows_plain:  # the pool is the previous stage's last layer
            strides[-1] = stride
        strides.append(stride)
    return strides


def _compute_edit_distance(first: StrideLayout, second: StrideLayout) -> int:
    """Return a count of differences, each weighted by how much it changes the network."""
    distance = 0 if first.stem_stride == second.stem_stride else 4
    for methods in itertools.zip_longest(first.downsampling, second.downsampling):
        if None in methods:  # a stage is added or removed
            distance += 3
        elif methods[0] != methods[1]:
            distance += 2 if "none" in methods else 1
    return distance
