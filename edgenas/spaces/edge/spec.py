"""The spec of one network of the edge space. Its JSON form is the genotype file."""

from typing import Annotated, Literal

from pydantic import Field, model_validator
from torch import nn

from edgenas.core.records import Record
from edgenas.spaces.base import FeatureExtractor, SideLength, format_stage_name
from edgenas.spaces.edge.blocks import Block, BlockKind, BlockPlan, Conv, plan_block
from edgenas.spaces.requirements import FeatureMap

Downsampling = Literal["none", "stride", "pool"]
Width = Annotated[int, Field(ge=1, le=2048)]
_MAX_WEIGHT_COUNT = 100_000_000


class Stem(Record):
    """The first convolution."""

    width: Width
    stride: Literal[1, 2, 4] = 1
    kernel: Literal[3, 4, 5, 7] = 3
    padded: bool = True


class Stage(Record):
    """`depth` blocks of one type and width. Any downsampling comes first."""

    width: Width
    depth: int = Field(1, ge=1, le=32)
    downsample: Downsampling = "none"
    kernel: Literal[1, 2, 3, 5, 7] = 3
    block: BlockKind = "plain"
    padded: bool = True

    @model_validator(mode="after")
    def _validate_padding(self) -> "Stage":
        """Reject a shrinking block that may have a shortcut, since the sizes would differ."""
        if self.block != "plain" and (self.kernel == 2 or not self.padded):
            raise ValueError(
                f"padded=false and kernel=2 require block='plain', not block={self.block!r}"
            )
        return self


class EdgeSpec(Record):
    """Implements `ArchitectureSpec` for the edge space."""

    space: Literal["edge"] = "edge"
    input_size: tuple[SideLength, SideLength] = (32, 32)
    width_multiple: Width = 8
    """A bottleneck's inner width is rounded to a multiple of this."""
    stem: Stem
    stages: tuple[Stage, ...] = Field(min_length=1, max_length=8)

    @model_validator(mode="after")
    def _validate_weight_count(self) -> "EdgeSpec":
        """Prevent a typo in a genotype file from allocating gigabytes."""
        channels, weight_count = self.stem.width, 0
        for stage in self.stages:
            weight_count += stage.depth * max(channels, stage.width) ** 2 * stage.kernel**2
            channels = stage.width
        if weight_count > _MAX_WEIGHT_COUNT:
            raise ValueError(
                f"the sum of depth x width^2 x kernel^2 over the stages is {weight_count:,}, and "
                f"the limit is {_MAX_WEIGHT_COUNT:,}; reduce a width or a depth"
            )
        return self

    @model_validator(mode="after")
    def _validate_input_size(self) -> "EdgeSpec":
        if not self._crops_borders:
            return self
        size = self.input_size
        for index, plans in enumerate(self.list_block_plans()):
            for plan in plans:
                size = plan.compute_output_size(size)
                if min(size) < 1:
                    height, width = self.input_size
                    location = f"stage {index}" if index else "the stem"
                    raise ValueError(
                        f"input_size {height}x{width} is too small: the feature map is empty "
                        f"after {location}; use larger images or padded stages"
                    )
        return self

    @property
    def _crops_borders(self) -> bool:
        """Whether any convolution is unpadded or even-sized, and so shrinks the feature map."""
        stages: list[Stem | Stage] = [self.stem, *self.stages]
        return any(stage.kernel % 2 == 0 or not stage.padded for stage in stages)

    def list_block_plans(self) -> list[list[BlockPlan]]:
        """Return the block plans of the stem and of each stage."""
        stem = self.stem
        plans = [[BlockPlan((Conv(3, stem.width, stem.kernel, stem.stride, padded=stem.padded),))]]
        channels, follows_plain = stem.width, True
        for stage in self.stages:
            conv = Conv(stage.width, stage.width, stage.kernel, padded=stage.padded)
            stride = 2 if stage.downsample == "stride" else 1
            first_conv = conv._replace(channels_in=channels, stride=stride)
            first_plan = plan_block(stage.block, first_conv, self.width_multiple)
            repeated_plan = plan_block(stage.block, conv, self.width_multiple)
            if stage.downsample == "pool" and follows_plain:
                plans[-1][-1] = plans[-1][-1]._replace(pool_last=True)
            elif stage.downsample == "pool":
                first_plan = first_plan._replace(pool_first=True)
            plans.append([first_plan] + [repeated_plan] * (stage.depth - 1))
            channels, follows_plain = stage.width, stage.block == "plain"
        return plans

    def list_feature_maps(self) -> list[FeatureMap]:
        feature_maps, stride, size = [], 1, self.input_size
        for plans in self.list_block_plans():
            for plan in plans:
                stride, size = stride * plan.stride, plan.compute_output_size(size)
            feature_maps.append(FeatureMap(plans[-1].body[-1].channels_out, stride, size))
        return feature_maps

    def build(self) -> FeatureExtractor:
        stages: dict[str, list[nn.Module]] = {
            format_stage_name(index): [Block(plan) for plan in plans]
            for index, plans in enumerate(self.list_block_plans())
        }
        channels, strides, _ = zip(*self.list_feature_maps(), strict=True)
        features = FeatureExtractor(stages, list(channels), list(strides))
        features.supports_any_input_size = not self._crops_borders
        return features

    def as_backbone(self) -> "EdgeSpec":
        return self

    def count_weights(self) -> int:
        plans = (plan for stage in self.list_block_plans() for plan in stage)
        convs = (conv for plan in plans for conv in (*plan.body, *(plan.shortcut or ())))
        return sum(conv.weight_count for conv in convs)

    def format_summary(self) -> str:
        """Return text like `32x32: 24u P 48k2 P 64x2 96/2:residual` (see docs/search.md)."""
        height, width = self.input_size
        parts = [f"{height}x{width}:", _format_conv(self.stem, self.stem.stride)]
        for stage in self.stages:
            text = _format_conv(stage, 2 if stage.downsample == "stride" else 1)
            text += f"x{stage.depth}" if stage.depth > 1 else ""
            text += f":{stage.block}" if stage.block != "plain" else ""
            parts.append(f"P {text}" if stage.downsample == "pool" else text)
        return " ".join(parts)


def _format_conv(stage: Stem | Stage, stride: int) -> str:
    kernel_suffix = f"k{stage.kernel}" if stage.kernel != 3 else ""
    padding_suffix = "" if stage.padded else "u"
    stride_suffix = f"/{stride}" if stride > 1 else ""
    return f"{stage.width}{kernel_suffix}{padding_suffix}{stride_suffix}"
