"""Extracts a sub-network from a pretrained backbone.

A sub-network is configured per *section*: the blocks whose outputs have one stride. Every backbone
has the same four sections, so a gene has the same meaning in all backbones.
"""

import functools
from collections.abc import Sequence
from typing import Literal, NamedTuple

from edgenas.core.errors import EdgenasError
from edgenas.core.records import ImageSize
from edgenas.spaces.pretrained.layers import BlockPlan, compute_chain_stride
from edgenas.spaces.pretrained.spec import PretrainedSpec
from edgenas.spaces.requirements import NO_REQUIREMENTS, BackboneRequirements

SECTION_STRIDES = (4, 8, 16, 32)
CUTS = (0, 1, 2, 3)
DROP_SLOTS = 4
"""The groups of droppable blocks in a section. With more blocks than slots, blocks share a slot."""
HeadExtent = Literal["none", "short", "whole"]
"""How much is used of the backbone's own head: the layers between its stages and its classifier."""
_HEAD_BLOCK_COUNTS: dict[HeadExtent, int | None] = {"none": 0, "short": 1, "whole": None}


class SectionConfig(NamedTuple):
    """The changes to one section. The default changes nothing."""

    width_fraction: float = 1.0
    """The fraction of each block's prunable channels that remains."""
    has_gates: bool = True
    has_original_activation: bool = True
    enabled_slots: tuple[bool, ...] = (True,) * DROP_SLOTS


class SubnetConfig(NamedTuple):
    """The changes to a backbone. The default changes nothing."""

    cut: int = 0
    """The number of stages that are removed from the end."""
    head: HeadExtent = "whole"
    sections: tuple[SectionConfig, ...] = (SectionConfig(),) * len(SECTION_STRIDES)


class _Section(NamedTuple):
    canonical_config: SectionConfig
    plans: list[BlockPlan]


class SubnetBuilder:
    """Creates the specs of one backbone's sub-networks that meet `requirements`.

    All layers are padded, and strided blocks are never dropped. So the requirements only restrict
    `cut`, and exclude a head with global pooling.
    """

    def __init__(
        self,
        backbone: PretrainedSpec,
        width_multiple: int,
        requirements: BackboneRequirements = NO_REQUIREMENTS,
    ) -> None:
        self._backbone, self._width_multiple = backbone, width_multiple
        *self._stages, self._head = backbone.stages
        self._section_plans: list[list[BlockPlan]] = [[] for _ in SECTION_STRIDES]
        stride = 1
        for plan in (plan for stage in self._stages for plan in stage):
            stride *= compute_chain_stride(plan.body)
            section_index = sum(stride > limit for limit in SECTION_STRIDES[:-1])
            self._section_plans[section_index].append(plan)
        self._get_section = functools.cache(self._create_section)
        self._slots_by_origin: dict[int, int] = {}
        for plans in self._section_plans:
            droppable = [plan.origin for plan in plans if plan.shortcut == ()]
            slot_count = min(len(droppable), DROP_SLOTS)
            for index, origin in enumerate(droppable):
                self._slots_by_origin[origin] = index * slot_count // len(droppable)
        self._min_cut, self._max_cut = self._find_cut_range(requirements.output_strides)
        self._allowed_heads = [
            extent
            for extent, count in _HEAD_BLOCK_COUNTS.items()
            if requirements == NO_REQUIREMENTS
            or not any(plan.has_global_pool for plan in self._head[:count])
        ]

    def canonicalize(self, config: SubnetConfig) -> SubnetConfig:
        """Return `config` within the requirements, with ineffective changes reset to defaults."""
        cut = min(max(config.cut, self._min_cut), self._max_cut)
        head = config.head if config.head in self._allowed_heads else self._allowed_heads[-1]
        if not self._head or (not cut and head == "short" and len(self._head) == 1):
            head = "whole"
        elif cut:  # the head's input channels match only the last stage
            head = "none"
        sections = tuple(
            self._get_section(index, cut, section).canonical_config
            for index, section in enumerate(config.sections)
        )
        return SubnetConfig(cut, head, sections)

    def create_spec(self, config: SubnetConfig, input_size: ImageSize) -> PretrainedSpec:
        """Return the sub-network's spec. `config` must be canonical."""
        plans_by_origin = {
            plan.origin: plan
            for index, section in enumerate(config.sections)
            for plan in self._get_section(index, config.cut, section).plans
        }
        stages = [
            tuple(plans_by_origin[plan.origin] for plan in stage if plan.origin in plans_by_origin)
            for stage in self._stages
        ]
        stages.append(self._head[: _HEAD_BLOCK_COUNTS[config.head]])
        return self._backbone.model_copy(
            update={
                "input_size": input_size,
                "stages": tuple(filter(None, stages)),
                "changes": self._format_changes(config, set(plans_by_origin)),
            }
        )

    def _find_cut_range(self, output_strides: Sequence[int]) -> tuple[int, int]:
        """Return the smallest and largest `cut` with which all `output_strides` remain."""
        max_cut = min(CUTS[-1], len(self._stages) - 2)
        if not output_strides:
            return 0, max_cut
        strides = [feature_map.stride for feature_map in self._backbone.list_feature_maps()[:-1]]
        if missing := sorted(set(output_strides) - set(strides)):
            raise EdgenasError(
                f"The backbone {self._backbone.backbone.partition('=')[0]} has no stage with "
                f"output stride {missing[0]} (available strides: "
                f"{', '.join(map(str, dict.fromkeys(strides)))}). Name other backbones in --space."
            )
        max_stride = max(output_strides)
        unread_stage_count = sum(stride > max_stride for stride in strides)
        max_cut = min(max_cut, unread_stage_count + strides.count(max_stride) - 1)
        return min(unread_stage_count, max_cut), max_cut

    def _get_last_origin(self, cut: int) -> int:
        return self._stages[-1 - cut][-1].origin

    def _create_section(self, index: int, cut: int, config: SectionConfig) -> _Section:
        last_origin = self._get_last_origin(cut)
        plans = [plan for plan in self._section_plans[index] if plan.origin <= last_origin]
        slots = [self._slots_by_origin.get(plan.origin) for plan in plans]
        enabled_slots = tuple(
            is_enabled or slot not in slots for slot, is_enabled in enumerate(config.enabled_slots)
        )
        plans = [
            plan
            for plan, slot in zip(plans, slots, strict=True)
            if slot is None or enabled_slots[slot]
        ]
        pruned = [
            plan.prune_channels(config.width_fraction, self._width_multiple) for plan in plans
        ]
        ungated = pruned if config.has_gates else [plan.remove_gates() for plan in pruned]
        final = ungated
        if not config.has_original_activation:
            final = [plan.substitute_relu() for plan in ungated]
        canonical_config = SectionConfig(
            width_fraction=1.0 if pruned == plans else config.width_fraction,
            has_gates=ungated == pruned,
            has_original_activation=final == ungated,
            enabled_slots=enabled_slots,
        )
        return _Section(canonical_config, final)

    def _format_changes(self, config: SubnetConfig, origins: set[int]) -> str:
        last_origin = self._get_last_origin(config.cut)
        sections = dict(zip((f"/{x}" for x in SECTION_STRIDES), config.sections, strict=True))
        widths = [section.width_fraction for section in config.sections]
        changes: dict[str, Sequence[object]] = {
            "cut after": [last_origin] if config.cut else [],
            "without": sorted(set(range(last_origin + 1)) - origins),
            "widths": [f"{width:.2g}".lstrip("0") for width in widths] if min(widths) < 1 else [],
            "no SE": [label for label, section in sections.items() if not section.has_gates],
            "ReLU": [
                label for label, section in sections.items() if not section.has_original_activation
            ],
        }
        parts = [" ".join(map(str, [name, *items])) for name, items in changes.items() if items]
        if config.head != "whole" and not config.cut:
            parts.append("no head" if config.head == "none" else "short head")
        return ", ".join(parts)
