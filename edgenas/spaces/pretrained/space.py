"""The pretrained space's genes: a backbone, an input size, and a sub-network config."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, get_args

import numpy as np

from edgenas.core.records import Architecture, Gene, Genotype, ImageSize
from edgenas.spaces.base import HEAD_KEY
from edgenas.spaces.pretrained.costs import Costs, compute_costs
from edgenas.spaces.pretrained.spec import PretrainedSpec
from edgenas.spaces.pretrained.subnet import (
    CUTS,
    DROP_SLOTS,
    SECTION_STRIDES,
    HeadExtent,
    SectionConfig,
    SubnetBuilder,
    SubnetConfig,
)
from edgenas.spaces.requirements import NO_REQUIREMENTS, BackboneRequirements
from edgenas.spaces.workload import WORK_FAMILIES

_WIDTH_FRACTIONS = (0.25, 0.375, 0.5, 0.625, 0.75, 0.875, 1.0)
_FLAGS = (False, True)
_FIRST_SECTION, _GENES_PER_SECTION = 4, 3 + DROP_SLOTS


class PretrainedSpace:
    """Implements `Space` for the sub-networks of `backbones` that meet `requirements`."""

    work_families: Sequence[str] = WORK_FAMILIES
    value_probabilities: Sequence[np.ndarray] | None = None

    def __init__(
        self,
        backbones: Sequence[PretrainedSpec],
        input_sizes: Sequence[ImageSize],
        width_multiple: int,
        requirements: BackboneRequirements = NO_REQUIREMENTS,
    ) -> None:
        self._builders = [SubnetBuilder(spec, width_multiple, requirements) for spec in backbones]
        self._input_sizes, self._width_multiple = input_sizes, width_multiple
        table: list[tuple[str, Sequence[Any], bool]] = [
            ("backbone", range(len(backbones)), False),
            ("resolution", range(len(input_sizes)), True),
            ("cut", CUTS, True),
            ("head", get_args(HeadExtent), True),
        ]
        for stride in SECTION_STRIDES:
            flags = ("gates", "activation", *(f"keep{slot + 1}" for slot in range(DROP_SLOTS)))
            table.append((f"stride{stride}.width", _WIDTH_FRACTIONS, True))
            table += [(f"stride{stride}.{flag}", _FLAGS, True) for flag in flags]
        self._values = [values for _, values, _ in table]
        self.genes: Sequence[Gene] = [
            Gene(name, len(values), ordered) for name, values, ordered in table
        ]
        self._get_costs = functools.lru_cache(2**15)(self._compute_costs)

    def canonicalize(self, genotype: Genotype) -> Genotype:
        return self._encode_genotype(*self._decode_genotype(genotype))

    def sample_genotype(self, rng: np.random.Generator) -> Genotype:
        """Sample small changes to every section.

        Gates are removed often and activations replaced rarely, because refitting the inherited
        weights compensates only for the former.
        """
        pruning_rate, removes_gates = rng.random() ** 3, rng.random() < 0.8
        sections = tuple(
            SectionConfig(
                _WIDTH_FRACTIONS[-1 - rng.binomial(len(_WIDTH_FRACTIONS) - 1, 0.6 * pruning_rate)],
                has_gates=bool((rng.random() < 0.9) != removes_gates),
                has_original_activation=bool(rng.random() > 0.1 * pruning_rate),
                enabled_slots=tuple((rng.random(DROP_SLOTS) > 0.25 * pruning_rate).tolist()),
            )
            for _ in SECTION_STRIDES
        )
        cut = CUTS[rng.choice(len(CUTS), p=(0.85, 0.1, 0.04, 0.01))]
        head = get_args(HeadExtent)[rng.choice(3, p=(0.05, 0.75, 0.2))]
        backbone, resolution = rng.integers([len(self._builders), len(self._input_sizes)]).tolist()
        return self._encode_genotype(backbone, resolution, SubnetConfig(cut, head, sections))

    def list_smallest_genotypes(self) -> list[Genotype]:
        section = SectionConfig(_WIDTH_FRACTIONS[0], False, False, (False,) * DROP_SLOTS)
        config = SubnetConfig(CUTS[-1], "none", (section,) * len(SECTION_STRIDES))
        genotypes = (
            self._encode_genotype(backbone, 0, config) for backbone in range(len(self._builders))
        )
        return sorted(genotypes, key=lambda genotype: self._get_costs(genotype).macs)

    def list_seed_genotypes(self) -> list[list[Genotype]]:
        """Return the sub-networks that lose the least accuracy for the latency that they save."""
        sections = (SectionConfig(width_fraction=0.75, has_gates=False),) * len(SECTION_STRIDES)
        return self._list_resolution_series(SubnetConfig(head="short", sections=sections))

    def list_baseline_genotypes(self) -> list[list[Genotype]]:
        return self._list_resolution_series(SubnetConfig())

    def compute_descriptors(self, genotype: Genotype) -> Sequence[float]:
        backbone, resolution, config = self._decode_genotype(genotype)
        costs = self._get_costs(genotype)
        full_costs = self._get_costs(self._encode_genotype(backbone, resolution, SubnetConfig()))
        sections = config.sections
        return (
            math.log(costs.macs),
            math.log(costs.weight_count),
            math.log(math.prod(self._input_sizes[resolution])),
            math.log(full_costs.weight_count),
            math.log(costs.macs / full_costs.macs),
            sum(math.log(section.width_fraction) for section in sections[:2]),
            sum(math.log(section.width_fraction) for section in sections[2:]),
            sum(section.enabled_slots.count(False) for section in sections),
            sum(not section.has_gates for section in sections),
            sum(not section.has_original_activation for section in sections),
            config.cut + 1 if config.head == "none" else config.cut,
        )

    def get_depth(self, genotype: Genotype) -> None:
        return None

    def get_workload(self, genotype: Genotype) -> Sequence[float]:
        return self._get_costs(genotype).workload

    def estimate_workload(self, architecture: Architecture) -> Sequence[float] | None:
        if architecture.get("space") != "timm" or HEAD_KEY in architecture:
            return None
        return compute_costs(PretrainedSpec(**architecture), self._width_multiple).workload

    def get_architecture(self, genotype: Genotype) -> Architecture:
        return self.create_spec(genotype).model_dump(mode="json")

    def create_spec(self, genotype: Genotype) -> PretrainedSpec:
        backbone, resolution, config = self._decode_genotype(genotype)
        builder = self._builders[backbone]
        return builder.create_spec(builder.canonicalize(config), self._input_sizes[resolution])

    def _list_resolution_series(self, config: SubnetConfig) -> list[list[Genotype]]:
        """Return, for each backbone, the genotypes of `config` at every input size."""
        resolutions = range(len(self._input_sizes))
        return [
            [self._encode_genotype(backbone, resolution, config) for resolution in resolutions]
            for backbone in range(len(self._builders))
        ]

    def _compute_costs(self, genotype: Genotype) -> Costs:
        return compute_costs(self.create_spec(genotype), self._width_multiple)

    def _decode_genotype(self, genotype: Genotype) -> tuple[int, int, SubnetConfig]:
        """Return the backbone index, the input size index and the sub-network config."""
        values = [options[index] for options, index in zip(self._values, genotype, strict=True)]
        backbone, resolution, cut, head = values[:_FIRST_SECTION]
        starts = range(_FIRST_SECTION, len(values), _GENES_PER_SECTION)
        section_values = (values[start : start + _GENES_PER_SECTION] for start in starts)
        sections = tuple(
            SectionConfig(width, gates, activation, tuple(slots))
            for width, gates, activation, *slots in section_values
        )
        return backbone, resolution, SubnetConfig(cut, head, sections)

    def _encode_genotype(self, backbone: int, resolution: int, config: SubnetConfig) -> Genotype:
        """Return the canonical genotype for a backbone index, input size index and config."""
        cut, head, sections = self._builders[backbone].canonicalize(config)
        section_values = itertools.chain.from_iterable(
            (*section[:-1], *section.enabled_slots) for section in sections
        )
        pairs = zip(self._values, [backbone, resolution, cut, head, *section_values], strict=True)
        return tuple(options.index(value) for options, value in pairs)
