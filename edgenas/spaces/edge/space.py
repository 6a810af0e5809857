"""The edge space's genes, fitted to the data's image size and the runtime's channel multiple."""

import functools
import math
from collections.abc import Sequence
from typing import Any, get_args

import numpy as np

from edgenas.core.records import Architecture, Gene, Genotype, ImageSize
from edgenas.spaces.base import HEAD_KEY, format_stage_name
from edgenas.spaces.edge.blocks import BlockKind, Conv
from edgenas.spaces.edge.costs import Costs, compute_costs
from edgenas.spaces.edge.prior import sample_stage_values
from edgenas.spaces.edge.spec import Downsampling, EdgeSpec, Stage, Stem
from edgenas.spaces.edge.strides import StrideConstraint, StrideLayout
from edgenas.spaces.requirements import NO_REQUIREMENTS, BackboneRequirements, downsample_size
from edgenas.spaces.workload import WORK_FAMILIES

_WIDTHS = (8, 16, 24, 32, 48, 64, 80, 96, 128, 160, 192, 256, 320, 384, 512)
_MAX_STEM_WIDTH = 64
_MAX_STAGE_WIDTHS = (128, 192, 256, 384, 512)
_STEM_KERNELS, _KERNELS, _PADDED_VALUES = (3, 4, 5), (1, 2, 3, 5), (True, False)
_DOWNSAMPLING: tuple[Downsampling, ...] = get_args(Downsampling)
_MIN_MAP_SIDE = 2

# Indices into a genotype, and offsets from a stage's first gene.
_RESOLUTION, _STEM_STRIDE, _STEM_KERNEL, _STEM_WIDTH, _STEM_PADDING, _STAGE_COUNT = range(6)
_FIRST_STAGE = _STAGE_COUNT + 1
_WIDTH, _DEPTH, _DOWNSAMPLE, _KERNEL, _BLOCK, _PADDING, _GENES_PER_STAGE = range(7)

# Indices of gene values.
_NO_DOWNSAMPLING, _STRIDE, _POOL = map(_DOWNSAMPLING.index, ("none", "stride", "pool"))
_PADDED, _UNPADDED = map(_PADDED_VALUES.index, (True, False))
_PLAIN = get_args(BlockKind).index("plain")
_DEFAULT_KERNEL = _KERNELS.index(3)


class EdgeSpace:
    """Implements `Space` for networks of a stem and up to 5 stages that meet `requirements`."""

    work_families: Sequence[str] = WORK_FAMILIES
    value_probabilities: Sequence[np.ndarray] | None = None

    def __init__(
        self,
        input_sizes: Sequence[ImageSize],
        width_multiple: int,
        requirements: BackboneRequirements = NO_REQUIREMENTS,
    ) -> None:
        self._width_multiple, self._requirements = width_multiple, requirements
        long_side = max(input_sizes[-1])
        self._max_stage_count = 4 if long_side <= 48 else 5
        stem_strides: Sequence[int]
        stem_strides = (1, 2) if long_side <= 48 else (1, 2, 4) if long_side <= 96 else (2, 4)
        self._stride_constraint = None
        if requirements.output_strides:
            self._stride_constraint = StrideConstraint(
                requirements.output_strides, stem_strides, self._max_stage_count
            )
            stem_strides = self._stride_constraint.stem_strides
        widths = sorted({math.ceil(width / width_multiple) * width_multiple for width in _WIDTHS})
        table: list[tuple[str, Sequence[Any], bool]] = [
            ("resolution", input_sizes, True),
            ("stem.stride", stem_strides, True),
            ("stem.kernel", _STEM_KERNELS, True),
            ("stem.width", [width for width in widths if width <= _MAX_STEM_WIDTH], True),
            ("stem.padded", _PADDED_VALUES, False),
            ("stages", range(1, self._max_stage_count + 1), True),
        ]
        for stage, max_width in enumerate(_MAX_STAGE_WIDTHS[: self._max_stage_count], 1):
            table += [
                (f"stage{stage}.width", [width for width in widths if width <= max_width], True),
                (f"stage{stage}.depth", (1, 2, 3, 4), True),
                (f"stage{stage}.downsample", _DOWNSAMPLING, False),
                (f"stage{stage}.kernel", _KERNELS, True),
                (f"stage{stage}.block", get_args(BlockKind), False),
                (f"stage{stage}.padded", _PADDED_VALUES, False),
            ]
        self._values = [values for _, values, _ in table]
        self._stage_starts = range(_FIRST_STAGE, len(table), _GENES_PER_STAGE)
        self.genes: Sequence[Gene] = [
            Gene(name, len(values), ordered) for name, values, ordered in table
        ]
        self._get_costs = functools.lru_cache(2**15)(self._compute_costs)

    def canonicalize(self, genotype: Genotype) -> Genotype:
        """Also enforces the requirements, and replaces values that waste time or skip pixels."""
        genes = list(genotype)
        if self._stride_constraint is not None:
            self._enforce_strides(genes, self._stride_constraint)
        if self._requirements.aligned:
            self._enforce_alignment(genes)
        size = self._repair_stem(genes)
        for start in self._stage_starts[: genes[_STAGE_COUNT] + 1]:
            stage_genes = genes[start : start + _GENES_PER_STAGE]
            if self._stride_constraint is None and min(size) <= _MIN_MAP_SIDE:
                stage_genes[_DOWNSAMPLE] = _NO_DOWNSAMPLING
            size = _repair_stage(stage_genes, size)
            genes[start : start + _GENES_PER_STAGE] = stage_genes
        self._reset_unused_stages(genes)
        return tuple(genes)

    def sample_genotype(self, rng: np.random.Generator) -> Genotype:
        sizes, strides = self._values[_RESOLUTION], self._values[_STEM_STRIDE]
        size = sizes[max(0, len(sizes) - int(rng.geometric(0.8 if len(sizes) < 4 else 0.4)))]
        stride = strides[max(0, len(strides) - int(rng.geometric(0.5)))]
        stem, *stages = sample_stage_values(
            min(size), stride, self._max_stage_count, self._requirements, rng
        )
        sampled = {"resolution": size, "stages": len(stages), "stem.stride": stride}
        for index, stage in enumerate([stem, *stages]):
            sampled |= {f"{format_stage_name(index)}.{key}": value for key, value in stage.items()}
        genes = (
            _find_nearest_index(values, sampled.get(gene.name, values[0]))
            for gene, values in zip(self.genes, self._values, strict=True)
        )
        return self.canonicalize(tuple(genes))

    def list_smallest_genotypes(self) -> list[Genotype]:
        # As few narrow plain stages as possible. The fastest downsampling depends on the device.
        genes = [0] * len(self.genes)
        genes[_STEM_STRIDE], genes[_STEM_PADDING] = self.genes[_STEM_STRIDE].size - 1, _UNPADDED
        if strides := self._requirements.output_strides:
            halving_count = round(math.log2(max(strides) / self._values[_STEM_STRIDE][-1]))
            genes[_STAGE_COUNT] = max(halving_count - 1, 0)
        genotypes = []
        for downsampling in range(len(_DOWNSAMPLING)):
            for start in self._stage_starts:
                genes[start + _DOWNSAMPLE], genes[start + _PADDING] = downsampling, _UNPADDED
            genotypes.append(self.canonicalize(tuple(genes)))
        return list(dict.fromkeys(genotypes))

    def list_seed_genotypes(self) -> list[list[Genotype]]:
        return []

    def list_baseline_genotypes(self) -> list[list[Genotype]]:
        return []

    def compute_descriptors(self, genotype: Genotype) -> Sequence[float]:
        return self._get_costs(genotype).descriptors

    def get_depth(self, genotype: Genotype) -> float:
        return self._get_costs(genotype).depth

    def get_workload(self, genotype: Genotype) -> Sequence[float]:
        return self._get_costs(genotype).workload

    def estimate_workload(self, architecture: Architecture) -> Sequence[float] | None:
        if architecture.get("space", "edge") != "edge" or HEAD_KEY in architecture:
            return None
        return compute_costs(EdgeSpec(**architecture), self._width_multiple).workload

    def get_architecture(self, genotype: Genotype) -> Architecture:
        return self.create_spec(genotype).model_dump(mode="json")

    def create_spec(self, genotype: Genotype) -> EdgeSpec:
        values = [options[index] for options, index in zip(self._values, genotype, strict=True)]
        return EdgeSpec(
            input_size=values[_RESOLUTION],
            width_multiple=self._width_multiple,
            stem=Stem(
                width=values[_STEM_WIDTH],
                stride=values[_STEM_STRIDE],
                kernel=values[_STEM_KERNEL],
                padded=values[_STEM_PADDING],
            ),
            stages=tuple(
                Stage(
                    width=values[start + _WIDTH],
                    depth=values[start + _DEPTH],
                    downsample=values[start + _DOWNSAMPLE],
                    kernel=values[start + _KERNEL],
                    block=values[start + _BLOCK],
                    padded=values[start + _PADDING],
                )
                for start in self._stage_starts[: values[_STAGE_COUNT]]
            ),
        )

    def _compute_costs(self, genotype: Genotype) -> Costs:
        return compute_costs(self.create_spec(genotype), self._width_multiple)

    def _reset_unused_stages(self, genes: list[int]) -> None:
        """Give each unused stage the values that make it a sensible stage to enable."""
        for start in self._stage_starts[genes[_STAGE_COUNT] + 1 :]:
            width = genes[start - _GENES_PER_STAGE + _WIDTH]
            defaults = width, 0, _NO_DOWNSAMPLING, _DEFAULT_KERNEL, _PLAIN, _UNPADDED
            genes[start : start + _GENES_PER_STAGE] = defaults

    def _enforce_strides(self, genes: list[int], constraint: StrideConstraint) -> None:
        """Change the stem stride, stage count and downsampling in place to meet `constraint`."""
        self._reset_unused_stages(genes)  # the repair may enable them
        stem_strides, starts = self._values[_STEM_STRIDE], self._stage_starts
        downsampling = tuple(_DOWNSAMPLING[genes[start + _DOWNSAMPLE]] for start in starts)
        layout = constraint.repair_layout(
            StrideLayout(
                stem_strides[genes[_STEM_STRIDE]], downsampling[: genes[_STAGE_COUNT] + 1]
            ),
            tuple(genes[start + _BLOCK] == _PLAIN for start in starts),
        )
        genes[_STEM_STRIDE] = stem_strides.index(layout.stem_stride)
        genes[_STAGE_COUNT] = len(layout.downsampling) - 1
        for start, method in zip(starts, layout.downsampling, strict=False):
            genes[start + _DOWNSAMPLE] = _DOWNSAMPLING.index(method)

    def _enforce_alignment(self, genes: list[int]) -> None:
        """Make every convolution padded and odd-sized in place, so that no map loses its border."""
        stem_stride = self._values[_STEM_STRIDE][genes[_STEM_STRIDE]]
        stem_kernel = max(_STEM_KERNELS[genes[_STEM_KERNEL]], stem_stride)
        genes[_STEM_KERNEL], genes[_STEM_PADDING] = _STEM_KERNELS.index(stem_kernel | 1), _PADDED
        for start in self._stage_starts:
            genes[start + _KERNEL] = _KERNELS.index(_KERNELS[genes[start + _KERNEL]] | 1)
            genes[start + _PADDING] = _PADDED

    def _repair_stem(self, genes: list[int]) -> ImageSize:
        """Change the stem's genes in place so that it skips no pixel. Return its output size."""
        size = self._values[_RESOLUTION][genes[_RESOLUTION]]
        stride = self._values[_STEM_STRIDE][genes[_STEM_STRIDE]]
        kernel = max(_STEM_KERNELS[genes[_STEM_KERNEL]], stride)
        padded = _PADDED_VALUES[genes[_STEM_PADDING]]
        output_size = _compute_output_size(size, kernel, stride, 1, padded)
        if output_size is None:
            kernel, genes[_STEM_PADDING] = kernel | 1, _PADDED
        genes[_STEM_KERNEL] = _STEM_KERNELS.index(kernel)
        return output_size or downsample_size(size, stride)


def _repair_stage(genes: list[int], size: ImageSize) -> ImageSize:
    """Change a stage's genes in place to suit an input of `size`. Return its output size."""
    size = downsample_size(size, 2) if genes[_DOWNSAMPLE] == _POOL else size
    stride = 2 if genes[_DOWNSAMPLE] == _STRIDE else 1
    kernel, padded = _KERNELS[genes[_KERNEL]], _PADDED_VALUES[genes[_PADDING]]
    is_plain = genes[_BLOCK] == _PLAIN
    if min(size) <= 3 * stride:
        kernel = min(kernel, 3)
    if not is_plain or kernel < stride:  # only plain, unstrided stages can be 1x1
        kernel, padded = max(kernel, 3), padded or not is_plain
    # If the kernel does not fit, try smaller ones first, since they cost less than padding.
    for candidate in reversed(_KERNELS):
        if stride <= candidate <= kernel and (
            output_size := _compute_output_size(size, candidate, stride, genes[_DEPTH] + 1, padded)
        ):
            kernel = candidate
            break
    else:
        kernel, padded, output_size = kernel | 1, True, downsample_size(size, stride)
    genes[_KERNEL] = _KERNELS.index(kernel)
    genes[_PADDING] = _PADDED if padded or kernel < 3 else _UNPADDED
    return output_size


@functools.cache
def _compute_output_size(
    size: ImageSize, kernel: int, stride: int, depth: int, padded: bool
) -> ImageSize | None:
    """Return the size after `depth` convolutions, of which the first has `stride`.

    Returns None if they would skip the last pixels, or shrink a side below `_MIN_MAP_SIDE`.
    """
    if padded and kernel % 2:
        return downsample_size(size, stride)
    first_conv = Conv(1, 1, kernel, stride, padded=padded)
    if any((side + 2 * first_conv.padding - kernel) % stride > first_conv.padding for side in size):
        return None
    for conv in [first_conv] + [first_conv._replace(stride=1)] * (depth - 1):
        size = conv.compute_output_size(size)
    return size if min(size) >= _MIN_MAP_SIDE else None


def _find_nearest_index(values: Sequence[Any], value: Any) -> int:
    """Return the index of `value`, or for an unrounded width, of the nearest value by ratio."""
    if value in values:
        return values.index(value)
    return int(np.abs(np.log(np.array(values) / value)).argmin())
