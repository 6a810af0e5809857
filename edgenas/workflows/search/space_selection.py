"""Selecting and creating the space that CA-NAS searches."""

from collections.abc import Sequence
from typing import NamedTuple

from edgenas.core.records import ImageSize
from edgenas.spaces.base import Space
from edgenas.spaces.composite import CompositeSpace
from edgenas.spaces.edge.space import EdgeSpace
from edgenas.spaces.pretrained.names import (
    DEFAULT_BACKBONES,
    is_pretrained_space,
    parse_backbone_names,
)
from edgenas.spaces.pretrained.space import PretrainedSpace
from edgenas.tasks.registry import create_task
from edgenas.tasks.spec import TaskSpec
from edgenas.workflows.search.preflight import Preflight

_MIN_PRETRAINED_SIDE = 64
_MAX_PRETRAINED_IMAGES = 50_000


class SpaceChoice(NamedTuple):
    name: str
    reason: str | None = None
    """Why `--space auto` selected it, as a clause that follows "as"."""


def select_space(
    preflight: Preflight, typical_size: ImageSize, train_count: int, limit_ms: float | None
) -> SpaceChoice:
    """Resolve `--space auto` from the data and, with a limit, from one backbone's latency."""
    height, width = typical_size
    if max(typical_size) < _MIN_PRETRAINED_SIDE:
        return SpaceChoice(
            "edge", f"images of {height}x{width} are too small for pretrained networks"
        )
    if train_count > _MAX_PRETRAINED_IMAGES:
        return SpaceChoice(
            "edge", f"{train_count:,} training images are enough to learn from scratch"
        )
    reason = f"{train_count:,} training images of {height}x{width} gain from pretrained weights"
    if limit_ms is None:
        return SpaceChoice("timm", reason)
    sizes = preflight.spec.list_input_sizes(typical_size, pretrained=True)
    space = create_space(f"timm:{DEFAULT_BACKBONES[0]}", preflight.spec, sizes, 1)
    latency_ms = preflight.measure_latency(
        space.get_architecture(space.list_baseline_genotypes()[0][0])
    ).p50
    if latency_ms > limit_ms:
        reason = f"the fastest whole backbone takes {latency_ms:.3g} ms, over the budget"
        return SpaceChoice("edge", reason)
    return SpaceChoice("timm", f"{reason}, and the budget allows them")


def create_space(
    name: str, spec: TaskSpec, input_sizes: Sequence[ImageSize], width_multiple: int
) -> Space:
    """Return the backbone space `name`, combined with any genes of the task's head."""
    space: Space
    if is_pretrained_space(name):
        # timm takes seconds to import, and no other space needs it.
        from edgenas.spaces.pretrained.backbones import plan_backbone

        backbones = [plan_backbone(backbone) for backbone in parse_backbone_names(name)]
        space = PretrainedSpace(backbones, input_sizes, width_multiple, spec.backbone_requirements)
    else:
        space = EdgeSpace(input_sizes, width_multiple, spec.backbone_requirements)
    head_space = create_task(spec).create_head_space(width_multiple)
    return space if head_space is None else CompositeSpace(space, head_space)
