"""Itemizes the work in a convolutional network, so that a latency can be fitted to each item.

Runtimes compute in tiles, and slow down when a layer exceeds a cache. Tile and cache sizes differ
between devices, so each likely size has an item, and the fit to measurements selects among them.
"""

import functools
from typing import NamedTuple

import numpy as np

from edgenas.core.records import ImageSize

PASSES = ("input", "pool", "sum", "gate", "hardswish", "silu", "unaligned")
"""Operations that need a separate pass over a feature map. A ReLU is fused into its convolution."""
HEAD_PASSES = ("resize", "concat")
"""Further passes, which only a head's workload counts."""
_CONV_KINDS = ("stem", "dense", "pointwise", "depthwise")
_CHANNEL_TILES = (32, 64)
_CACHE_SIZES = (2**16, 2**18, 2**20, 2**21)  # in elements
_INNER_CACHE_SIZES = (2**13, 12 * 2**10)
_FIXED_CALL_COUNT = 4  # kernel calls before and after the blocks
# A CPU kernel holds a tile of accumulators in registers, and stalls if the tile has fewer than 8.
_TILE_VECTORS, _MIN_ACCUMULATORS = 4, 8

_Item = tuple[str, object]
"""A work family, and a variant within the family."""
_BACKBONE_ITEMS: list[_Item] = [
    *(
        (family, kind)
        for kind in _CONV_KINDS
        for family in ("calls", "macs", "values", "rows", "edges", "idle")
    ),
    *((family, kind) for kind in PASSES for family in ("calls", "values")),
    *(("padding", tile) for tile in _CHANNEL_TILES),
    *(("spilled tiles", size) for size in _INNER_CACHE_SIZES),
    *(("weights", loads) for loads in ("once", "by row")),
    *((family, size) for size in _CACHE_SIZES for family in ("spilled weights", "spilled values")),
]
_ITEMS: list[_Item] = [
    *_BACKBONE_ITEMS,
    *((family, kind) for kind in HEAD_PASSES for family in ("calls", "values")),
]
_ITEM_INDICES = {item: index for index, item in enumerate(_ITEMS)}
WORK_FAMILIES = tuple(family for family, _ in _BACKBONE_ITEMS)
HEAD_WORK_FAMILIES = tuple(family for family, _ in _ITEMS)


class ConvShape(NamedTuple):
    """The parameters of a square convolution that determine its work."""

    channels_in: int
    channels_out: int
    kernel: int
    stride: int
    padding: int
    groups: int


class WorkCounter:
    """Accumulates the work of layers. A search counts thousands of networks per second."""

    def __init__(self, lane_count: int) -> None:
        """The runtime rounds channel counts up to a multiple of `lane_count`."""
        self.macs = self.weight_count = 0
        self._lane_count, self._amounts = lane_count, np.zeros(len(_ITEMS))

    def add_counter(self, other: "WorkCounter") -> None:
        self.macs += other.macs
        self.weight_count += other.weight_count
        self._amounts += other._amounts

    def add_conv(self, conv: ConvShape, output_size: ImageSize) -> None:
        weight_count = conv.channels_out * conv.channels_in // conv.groups * conv.kernel**2
        self.weight_count += weight_count
        self.macs += weight_count * output_size[0] * output_size[1]
        self._amounts += _compute_conv_amounts(conv, output_size, self._lane_count)
        if conv.groups > 1 and conv.channels_out % self._lane_count:
            self.add_pass("unaligned", conv.channels_out, output_size)

    def add_pass(self, kind: str, channels: int, size: ImageSize) -> None:
        """Count one pass over a feature map. `kind` is in `PASSES` or `HEAD_PASSES`."""
        self._amounts[_ITEM_INDICES["calls", kind]] += 1
        self._amounts[_ITEM_INDICES["values", kind]] += channels * size[0] * size[1]

    def get_backbone_workload(self, input_size: ImageSize) -> list[float]:
        """Return the counted work and a network's fixed work, in the order of `WORK_FAMILIES`."""
        amounts = self.get_head_workload()[: len(_BACKBONE_ITEMS)]
        amounts[_ITEM_INDICES["calls", "input"]] = _FIXED_CALL_COUNT
        amounts[_ITEM_INDICES["values", "input"]] = 3 * input_size[0] * input_size[1]
        return amounts

    def get_head_workload(self) -> list[float]:
        """Return the counted work, in the order of `HEAD_WORK_FAMILIES`."""
        amounts = self._amounts.tolist()
        for size in _CACHE_SIZES:
            amounts[_ITEM_INDICES["spilled weights", size]] = max(self.weight_count - size, 0)
        return amounts


@functools.lru_cache(2**12)
def _compute_conv_amounts(conv: ConvShape, output_size: ImageSize, lane_count: int) -> np.ndarray:
    work = _itemize_conv(conv, output_size, lane_count)
    return np.array([work.get(item, 0) for item in _ITEMS], float)


def _itemize_conv(conv: ConvShape, output_size: ImageSize, lane_count: int) -> dict[_Item, int]:
    (rows, columns), kernel, inputs = output_size, conv.kernel, conv.channels_in // conv.groups
    kind = _get_conv_kind(conv)
    outputs = _round_up(conv.channels_out, lane_count)
    inputs = _round_up(inputs, lane_count) if inputs > lane_count else inputs
    # Kernel rows that lie on padding are skipped. Kernel columns that do take a slower path.
    skipped_rows = min(conv.padding * (conv.padding + 1) // conv.stride, rows * (kernel - 1))
    edge_columns = min(2 * conv.padding // conv.stride, columns)
    taps = inputs * (rows * kernel - skipped_rows) * kernel  # per column of one output channel
    values = outputs * rows * columns
    work: dict[_Item, int] = {
        ("calls", kind): 1,
        ("macs", kind): outputs * taps * columns,
        ("values", kind): values,
        ("rows", kind): rows * outputs * -(-inputs // lane_count),
        ("edges", kind): outputs * taps * edge_columns,
        ("weights", "once"): outputs * inputs * kernel**2,
        ("weights", "by row"): outputs * taps,
    }
    live_values = values + conv.channels_in * rows * columns * conv.stride**2
    work |= {("spilled values", size): max(live_values - size, 0) for size in _CACHE_SIZES}
    if kind == "depthwise":
        return work
    for tile in _CHANNEL_TILES:
        work["padding", tile] = (_round_up(outputs, tile) - outputs) * taps * columns
    tile_weights = min(outputs, _TILE_VECTORS * lane_count) * min(inputs, lane_count) * kernel**2
    for size in _INNER_CACHE_SIZES:
        if tile_weights > size:
            work["spilled tiles", size] = outputs * taps * (columns + 4 * edge_columns)
    if kind == "pointwise" and conv.stride == 1:  # the runtime treats the whole map as one row
        taps, columns = inputs, rows * columns
    idle_slots = _count_idle_slots(outputs // lane_count, columns, edge_columns, lane_count)
    work["idle", kind] = taps * idle_slots
    return work


def _get_conv_kind(conv: ConvShape) -> str:
    if conv.channels_in // conv.groups == 1:
        return "depthwise"
    if conv.channels_in == 3:
        return "stem"
    return "pointwise" if conv.kernel == 1 else "dense"


def _count_idle_slots(vector_count: int, columns: int, edge_columns: int, lane_count: int) -> int:
    """Return the number of unused accumulator slots in one output row.

    ONNX Runtime's tiles are 6 columns wide with AVX-512, and 3 with AVX2.
    """
    max_tile_width = 6 if lane_count >= 16 else 3
    full_tile_count, remainder = divmod(columns - edge_columns, max_tile_width)
    # Pairs of a tile dimension and the number of tiles that have it.
    widths = [
        (max_tile_width, full_tile_count),
        (3, remainder // 3),
        (remainder % 3, 1),
        (1, edge_columns),
    ]
    heights = [(_TILE_VECTORS, vector_count // _TILE_VECTORS), (vector_count % _TILE_VECTORS, 1)]
    return sum(
        horizontal_count * vertical_count * max(_MIN_ACCUMULATORS - width * height, 0)
        for width, horizontal_count in widths
        for height, vertical_count in heights
        if width and height
    )


def _round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple
