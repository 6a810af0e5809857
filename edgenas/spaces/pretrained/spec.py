"""The spec of one pretrained network. Its JSON form lists every layer, so it needs no timm."""

import math
from collections.abc import Iterator
from itertools import takewhile
from typing import Literal

from pydantic import Field, model_validator
from torch import nn

from edgenas.core.records import Record
from edgenas.spaces.base import FeatureExtractor, SideLength, format_stage_name
from edgenas.spaces.pretrained.layers import (
    Block,
    BlockPlan,
    Conv,
    compute_chain_stride,
    compute_output_size,
    count_layer_weights,
    get_output_channels,
    iterate_layer_inputs,
)
from edgenas.spaces.requirements import FeatureMap

_MAX_WEIGHT_COUNT = 200_000_000


class PretrainedSpec(Record):
    """Implements `ArchitectureSpec` for a pretrained backbone or one of its sub-networks."""

    space: Literal["timm"] = "timm"
    backbone: str
    """The source of the initial weights: NAME or NAME=FILE."""
    input_size: tuple[SideLength, SideLength]
    changes: str = ""
    """A human-readable list of the differences from the backbone."""
    stages: tuple[tuple[BlockPlan, ...], ...] = Field(min_length=1, max_length=16)
    """The first stage is the stem."""

    @model_validator(mode="after")
    def _validate_blocks(self) -> "PretrainedSpec":
        for plan, channels_in in self.iterate_block_inputs():
            chains = [plan.body] if plan.shortcut is None else [plan.body, plan.shortcut]
            output_shapes = {
                (get_output_channels(chain, channels_in), compute_chain_stride(chain))
                for chain in chains
            }
            has_invalid_groups = any(
                isinstance(layer, Conv) and math.gcd(layer.width, channels) % layer.groups
                for chain in chains
                for layer, channels in iterate_layer_inputs(chain, channels_in)
            )
            if len(output_shapes) > 1 or has_invalid_groups:
                raise ValueError(f"the widths or strides of block {plan.origin} do not match")
        if (weight_count := self.count_weights()) > _MAX_WEIGHT_COUNT:
            raise ValueError(
                f"the weight count is {weight_count:,}, and the limit is {_MAX_WEIGHT_COUNT:,}"
            )
        return self

    def iterate_block_inputs(self) -> Iterator[tuple[BlockPlan, int]]:
        """Yield each block plan with its input channel count."""
        channels = 3
        for plan in (plan for stage in self.stages for plan in stage):
            yield plan, channels
            channels = get_output_channels(plan.body, channels)

    def list_feature_maps(self) -> list[FeatureMap]:
        """A global pool makes a stage's size 1x1, and does not count towards its stride."""
        feature_maps, channels, stride, size = [], 3, 1, self.input_size
        for plans in self.stages:
            layers = [layer for plan in plans for layer in plan.body]
            channels = get_output_channels(layers, channels)
            stride *= compute_chain_stride(layers)
            for layer in layers:
                size = compute_output_size(layer, size)
            feature_maps.append(FeatureMap(channels, stride, size))
        return feature_maps

    def build(self) -> FeatureExtractor:
        block_inputs = self.iterate_block_inputs()
        stages: dict[str, list[nn.Module]] = {
            format_stage_name(index): [Block(*next(block_inputs)) for _ in plans]
            for index, plans in enumerate(self.stages)
        }
        channels, strides, _ = zip(*self.list_feature_maps(), strict=True)
        features = FeatureExtractor(stages, list(channels), list(strides))
        features.backbone = self.backbone
        return features

    def as_backbone(self) -> "PretrainedSpec":
        stages = (
            tuple(takewhile(lambda plan: not plan.has_global_pool, plans)) for plans in self.stages
        )
        return self.model_copy(update={"stages": tuple(takewhile(bool, stages))})

    def count_weights(self) -> int:
        return sum(
            count_layer_weights(layer, channels)
            for plan, channels_in in self.iterate_block_inputs()
            for chain in (plan.body, plan.shortcut or ())
            for layer, channels in iterate_layer_inputs(chain, channels_in)
        )

    def format_summary(self) -> str:
        """Return text like `96x128: resnet18, without 2 4, widths 1 1 .5 .75`."""
        name = self.backbone.partition("=")[0]
        return "{}x{}: ".format(*self.input_size) + ", ".join(filter(None, [name, self.changes]))
