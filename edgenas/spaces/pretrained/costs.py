"""The costs of a sub-network of a backbone, for the search's models."""

from collections.abc import Sequence
from typing import NamedTuple

from edgenas.core.records import ImageSize
from edgenas.spaces.pretrained.layers import (
    Conv,
    Gate,
    Layer,
    compute_output_size,
    get_output_channels,
    iterate_layer_inputs,
)
from edgenas.spaces.pretrained.spec import PretrainedSpec
from edgenas.spaces.workload import PASSES, ConvShape, WorkCounter


class Costs(NamedTuple):
    """A network's multiply-accumulate count, weight count and workload."""

    macs: int
    weight_count: int
    workload: list[float]


def compute_costs(spec: PretrainedSpec, lane_count: int) -> Costs:
    """Return the costs on a runtime that rounds channels up to a multiple of `lane_count`."""
    work, size = WorkCounter(lane_count), spec.input_size
    for plan, channels_in in spec.iterate_block_inputs():
        _add_chain(work, plan.shortcut or (), channels_in, size)
        size = _add_chain(work, plan.body, channels_in, size)
        if plan.shortcut is not None:
            work.add_pass("sum", get_output_channels(plan.body, channels_in), size)
    return Costs(work.macs, spec.count_weights(), work.get_backbone_workload(spec.input_size))


def _add_chain(
    work: WorkCounter, chain: Sequence[Layer], channels_in: int, size: ImageSize
) -> ImageSize:
    """Add the layers of `chain` to `work`, and return the chain's output size."""
    for layer, channels in iterate_layer_inputs(chain, channels_in):
        output_size = compute_output_size(layer, size)
        if isinstance(layer, Conv):
            geometry = layer.kernel, layer.stride, layer.kernel // 2, layer.groups
            work.add_conv(ConvShape(channels, layer.width, *geometry), output_size)
            if layer.activation in PASSES:
                work.add_pass(layer.activation, layer.width, output_size)
        elif isinstance(layer, Gate):
            work.add_pass("gate", channels, size)
            for widths in ((channels, layer.squeezed), (layer.squeezed, channels)):
                work.add_conv(ConvShape(*widths, kernel=1, stride=1, padding=0, groups=1), (1, 1))
        else:
            work.add_pass("pool", channels, size)
        size = output_size
    return size
