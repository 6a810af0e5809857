"""The spec of one network of the darts space. Its JSON form is a genotype file."""

import functools
from collections import Counter
from typing import Annotated, Any, Literal

import torch
from pydantic import Field, model_validator

from edgenas.core.records import Record
from edgenas.spaces.base import SideLength
from edgenas.spaces.darts.cells import CellPlan, Wiring, create_shared_plans
from edgenas.spaces.darts.modules import CellStack
from edgenas.spaces.darts.stems import STEMS, select_stem
from edgenas.spaces.requirements import FeatureMap, downsample_size

_MAX_CELL_COUNT = 64
# The papers' sizes for a final training.
_DEFAULT_SIZES = {"cifar": {"cells": 20, "channels": 36}, "imagenet": {"cells": 14, "channels": 48}}


class DartsSpec(Record):
    """Implements `ArchitectureSpec` for a network of DARTS cells.

    `cells` is either a count of cells that share `normal` and `reduce`, or a list of cell plans.
    """

    space: Literal["darts"] = "darts"
    input_size: tuple[SideLength, SideLength] = (32, 32)
    stem: Literal["cifar", "imagenet"]
    channels: int = Field(ge=2, le=512)
    cells: (
        Annotated[int, Field(ge=1, le=_MAX_CELL_COUNT)]
        | Annotated[tuple[CellPlan, ...], Field(min_length=1, max_length=_MAX_CELL_COUNT)]
    )
    normal: Wiring | None = None
    reduce: Wiring | None = None
    auxiliary: bool = True
    drop_path: float = Field(0.2, ge=0, le=0.9)

    @model_validator(mode="before")
    @classmethod
    def _apply_size_defaults(cls, fields: dict[str, Any]) -> dict[str, Any]:
        """Default the stem to suit `input_size`, and the cells and channels to suit the stem."""
        size = fields.get("input_size")
        is_size = isinstance(size, list | tuple) and {*map(type, size)} == {int}
        stem = fields.get("stem", select_stem(size or ()) if is_size else "cifar")
        return {
            "stem": stem,
            **_DEFAULT_SIZES["imagenet" if stem == "imagenet" else "cifar"],
            **fields,
        }

    @model_validator(mode="after")
    def _validate_cells(self) -> "DartsSpec":
        has_wirings = [wiring is not None for wiring in (self.normal, self.reduce)]
        if has_wirings != [isinstance(self.cells, int)] * 2:
            raise ValueError("specify either normal and reduce, or a list as cells")
        reduction_count = sum(plan.reduces for plan in self.list_cell_plans())
        min_side = STEMS[self.stem].stride * 2 ** max(reduction_count - 1, 0) + 1
        if min(self.input_size) < min_side:
            height, width = self.input_size
            raise ValueError(
                f"input_size is {height}x{width}, but stem={self.stem!r} with {reduction_count} "
                f"reduction cells needs at least {min_side} pixels per side"
            )
        return self

    def list_cell_plans(self) -> tuple[CellPlan, ...]:
        if not isinstance(self.cells, int):
            return self.cells
        assert self.normal and self.reduce
        return create_shared_plans(self.normal, self.reduce, self.cells)

    def list_feature_maps(self) -> list[FeatureMap]:
        stem, channels = STEMS[self.stem], self.channels
        stride = stem.stride
        stages = [(stem.channel_multiplier * channels, stride)]
        for plan in self.list_cell_plans():
            if plan.reduces:
                channels, stride = 2 * channels, 2 * stride
            elif len(stages) > 1:  # the cell extends the current stage
                stages.pop()
            stages.append((channels * len(plan.concat), stride))
        return [
            FeatureMap(channels, stride, downsample_size(self.input_size, stride))
            for channels, stride in stages
        ]

    def build(self) -> CellStack:
        plans = self.list_cell_plans()
        return CellStack(self.stem, self.channels, plans, self.auxiliary, self.drop_path)

    def as_backbone(self) -> "DartsSpec":
        return self.model_copy(update={"auxiliary": False, "drop_path": 0})

    def count_weights(self) -> int:
        return _count_weights(self)

    def format_summary(self) -> str:
        """Return text like `32x32: 20 cells of 36, 52% sep 28% skip 15% pool 5% dil`."""
        plans, (height, width) = self.list_cell_plans(), self.input_size
        ops = [op for plan in plans for op, _ in plan.edges]
        kinds = Counter("pool" if "pool" in op else op.split("_")[0] for op in ops)
        fractions = " ".join(
            f"{count / len(ops):.0%} {kind}" for kind, count in kinds.most_common()
        )
        cells = f"{len(plans)} cells" if len(plans) > 1 else "1 cell"
        return f"{height}x{width}: {cells} of {self.channels}, {fractions}"


@functools.lru_cache(16)
def _count_weights(spec: DartsSpec) -> int:
    with torch.device("meta"):
        return sum(weight.numel() for weight in spec.build().parameters())
