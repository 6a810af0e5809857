"""Features of an edge network for the search's models, computed in microseconds."""

import functools
import math
from typing import NamedTuple

from edgenas.core.records import ImageSize
from edgenas.spaces.edge.blocks import BlockPlan, Conv
from edgenas.spaces.edge.spec import EdgeSpec
from edgenas.spaces.requirements import downsample_size
from edgenas.spaces.workload import ConvShape, WorkCounter


class Costs(NamedTuple):
    """A network's depth, descriptors and workload, as `Space` defines them."""

    depth: int
    descriptors: tuple[float, ...]
    workload: list[float]


def compute_costs(spec: EdgeSpec, lane_count: int) -> Costs:
    """Return the costs on a runtime that rounds channels up to a multiple of `lane_count`."""
    plans = [plan for stage in spec.list_block_plans() for plan in stage]
    work, size = WorkCounter(lane_count), spec.input_size
    for plan in plans:
        block_work, size = _count_block_work(plan, size, lane_count)
        work.add_counter(block_work)
    convs = [conv for plan in plans for conv in plan.body]
    spatial_count = sum(conv.kernel > 1 for conv in convs)
    # All 1x1 layers together count as one, since further ones add little.
    depth = spatial_count + 1 if spatial_count < len(convs) else spatial_count
    relu_count = sum(conv.relu for conv in convs) + sum(plan.relu_after_sum for plan in plans)
    side = math.sqrt(math.prod(spec.input_size))
    widths = [spec.stem.width] + [stage.width for stage in spec.stages]
    descriptors = (
        math.log(work.macs),
        math.log(work.weight_count),
        math.log(side),
        math.log(side / spec.stem.stride),
        math.log(math.prod(size)),
        math.log(min(_compute_receptive_field(plans) / side, 2)),
        math.log(spatial_count),
        math.log(relu_count),
        math.log(min(widths)),
        math.log(widths[-1]),
        float(sum(stage.downsample == "pool" for stage in spec.stages)),
        sum(plan.shortcut is not None for plan in plans) / spatial_count,
        sum(conv.padding > 0 for conv in convs) / spatial_count,
        sum(stage.block in ("fused", "depthwise") for stage in spec.stages) / len(spec.stages),
    )
    return Costs(depth, descriptors, work.get_backbone_workload(spec.input_size))


@functools.lru_cache(2**13)
def _count_block_work(
    plan: BlockPlan, size: ImageSize, lane_count: int
) -> tuple[WorkCounter, ImageSize]:
    """Return the block's work on an input of `size`, and its output size."""
    work = WorkCounter(lane_count)
    if plan.pool_first:
        work.add_pass("pool", plan.body[0].channels_in, size)
        size = downsample_size(size, 2)
    _add_convs(work, plan.shortcut or (), size)
    size, channels = _add_convs(work, plan.body, size), plan.body[-1].channels_out
    if plan.shortcut is not None:
        work.add_pass("sum", channels, size)
    if plan.pool_last:
        work.add_pass("pool", channels, size)
        size = downsample_size(size, 2)
    return work, size


def _add_convs(work: WorkCounter, convs: tuple[Conv, ...], size: ImageSize) -> ImageSize:
    """Add a chain of convolutions to `work`, and return the chain's output size."""
    for conv in convs:
        size = conv.compute_output_size(size)
        work.add_conv(ConvShape(*conv[:4], conv.padding, conv.groups), size)
    return size


def _compute_receptive_field(plans: list[BlockPlan]) -> int:
    field = total_stride = 1
    for plan in plans:
        windows = [(conv.kernel, conv.stride) for conv in plan.body]
        if plan.pool_first:
            windows.insert(0, (2, 2))
        if plan.pool_last:
            windows.append((2, 2))
        for kernel, stride in windows:
            field, total_stride = field + (kernel - 1) * total_stride, total_stride * stride
    return field
