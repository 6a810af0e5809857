"""Itemizes the work in a network of cells, so that a latency can be fitted to each item."""

import functools
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple, get_args

import numpy as np

from edgenas.core.records import ImageSize
from edgenas.spaces.darts.cells import INPUT_STATES, Op
from edgenas.spaces.darts.spec import DartsSpec
from edgenas.spaces.darts.stems import STEMS

# Each stage has its own items, because a kernel's efficiency depends on the channel count.
_STAGE_COUNT = 3
_OPS = get_args(Op)
_ITEMS = [
    *(("calls", name) for name in (*_OPS, "cell", "network")),
    *(("strided", op) for op in _OPS),
    *(("windows", op, stage) for op in _OPS for stage in range(_STAGE_COUNT)),
    *((family, stage) for family in ("macs", "values") for stage in range(_STAGE_COUNT)),
    ("macs", "stem"),
]
WORK_FAMILIES = tuple(str(item[0]) for item in _ITEMS)


class CellShape(NamedTuple):
    """The shape of the feature maps inside a cell."""

    stage: int
    channels: int
    pixel_count: int
    reduces: bool


def iterate_cell_shapes(
    size: ImageSize, stem: str, channels: int, reduces: Iterable[bool]
) -> Iterator[CellShape]:
    """Yield each cell's shape for an input of `size`. `reduces` has one flag per cell."""
    reduction_count = 0
    for is_reducing in reduces:
        reduction_count += is_reducing
        pixel_count = math.prod(
            -(-side // (STEMS[stem].stride << reduction_count)) for side in size
        )
        yield CellShape(
            min(reduction_count, _STAGE_COUNT - 1),
            channels << reduction_count,
            pixel_count,
            is_reducing,
        )


@functools.lru_cache(2**12)
def estimate_op_work(op: str, source: int, shape: CellShape) -> np.ndarray:
    """Return the work of `op` on an edge from state `source`. Do not modify the result."""
    is_strided, values = shape.reduces and source < INPUT_STATES, shape.channels * shape.pixel_count
    if op == "none" or (op == "skip_connect" and not is_strided):
        return _create_work_vector({})
    kernel = 1 if op == "skip_connect" else int(op[-1])
    repeats = 2 if op.startswith("sep") else 1
    channel_mix_count = 0 if "pool" in op else 2 * kernel if op.startswith("conv") else repeats
    return _create_work_vector(
        {
            ("calls", op): 2 * repeats if "_conv" in op else 1,
            ("strided", op): kernel**2 * values if is_strided else 0,
            ("windows", op, shape.stage): repeats * kernel**2 * values,
            ("macs", shape.stage): channel_mix_count * shape.channels * values,
        }
    )


def estimate_network_work(spec: DartsSpec) -> np.ndarray:
    """Return the work of the whole network, in the order of `WORK_FAMILIES`."""
    plans, channels = spec.list_cell_plans(), spec.channels
    shapes = iterate_cell_shapes(
        spec.input_size, spec.stem, channels, (plan.reduces for plan in plans)
    )
    stem_macs = channels * math.prod(spec.input_size) / STEMS[spec.stem].stride
    work = _create_work_vector({("calls", "network"): 4, ("macs", "stem"): 81 * stem_macs})
    widths = [channels * STEMS[spec.stem].channel_multiplier] * INPUT_STATES
    for plan, shape in zip(plans, shapes, strict=True):
        values, node_count = shape.channels * shape.pixel_count, len(plan.edges) // 2
        cell_overhead = {
            ("calls", "cell"): INPUT_STATES + node_count + 1,
            ("macs", shape.stage): sum(widths) * values * (4 if shape.reduces else 1),
            ("values", shape.stage): (node_count + len(plan.concat)) * values,
        }
        work += _create_work_vector(cell_overhead) + sum(
            estimate_op_work(*edge, shape) for edge in plan.edges
        )
        widths = [widths[1], shape.channels * len(plan.concat)]
    return work


def _create_work_vector(amounts: Mapping[Any, float]) -> np.ndarray:
    return np.array([amounts.get(item, 0) for item in _ITEMS], float)
