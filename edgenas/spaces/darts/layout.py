"""The layout of a supernet: its cells, and the ops that have not been pruned."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from edgenas.core.records import ImageSize, Record
from edgenas.spaces.darts.cells import INPUT_STATES, Wire
from edgenas.spaces.darts.costs import CellShape, iterate_cell_shapes
from edgenas.spaces.darts.spec import DartsSpec
from edgenas.spaces.darts.stems import select_stem

OPS = (
    "none", "max_pool_3x3", "avg_pool_3x3", "skip_connect",
    "sep_conv_3x3", "sep_conv_5x5", "dil_conv_3x3", "dil_conv_5x5",
)  # fmt: skip
NONE, SKIP = OPS.index("none"), OPS.index("skip_connect")


@functools.cache
def list_edges(nodes: int) -> tuple[tuple[int, int], ...]:
    """Return each edge's node and source state, in the order of a mixture's rows."""
    states = range(INPUT_STATES, INPUT_STATES + nodes)
    return tuple((node, source) for node in states for source in range(node))


class MixedPlan(Record):
    """One cell of a supernet."""

    id: int
    """Does not change when other cells are inserted."""
    reduces: bool
    table: int
    """The index of the cell's mixture."""
    is_fading_in: bool = False


class Layout(Record):
    """The description from which a supernet is built."""

    input_size: ImageSize
    channels: int
    nodes: int
    cells: tuple[MixedPlan, ...]
    live: tuple[tuple[tuple[bool, ...], ...], ...]
    """Whether an op is unpruned, indexed by mixture, edge and op."""
    rewards: bool = False
    """If True, the logits receive the mixing weights' gradient, bypassing the softmax."""
    shares_mixtures: bool = False
    """If True, all normal cells use mixture 0, and all reduction cells use mixture 1."""
    drops_skips: bool = False

    def replace_live_ops(self, live: np.ndarray, **changes: object) -> "Layout":
        """Return a validated copy with `live` and the fields in `changes` replaced."""
        return Layout.model_validate({**dict(self), "live": live.tolist(), **changes})

    def get_selectable_ops(self) -> np.ndarray:
        """Return `live` as an array, with the op "none" set to False."""
        return np.array(self.live) & (np.arange(len(OPS)) != NONE)

    def list_cell_shapes(self) -> list[CellShape]:
        reduces = (plan.reduces for plan in self.cells)
        return list(
            iterate_cell_shapes(
                self.input_size, select_stem(self.input_size), self.channels, reduces
            )
        )

    def create_spec(self, wires_by_cell: Sequence[Sequence[Wire]]) -> DartsSpec:
        """Return the network with this layout's depth and width, and separate wires per cell."""
        pairs = zip(self.cells, wires_by_cell, strict=True)
        return self._create_spec(
            [self._create_wiring(wires, reduces=plan.reduces) for plan, wires in pairs]
        )

    def create_shared_spec(self, normal: Sequence[Wire], reduce: Sequence[Wire]) -> DartsSpec:
        """Return the network with this layout's depth and width, and shared wirings."""
        return self._create_spec(
            len(self.cells), normal=self._create_wiring(normal), reduce=self._create_wiring(reduce)
        )

    def _create_wiring(self, wires: Sequence[Wire], **fields: bool) -> dict[str, Any]:
        return {"edges": wires, "concat": range(INPUT_STATES, INPUT_STATES + self.nodes), **fields}

    def _create_spec(self, cells: Any, **shared: Any) -> DartsSpec:
        sizes = {"input_size": self.input_size, "channels": self.channels, "cells": cells}
        return DartsSpec.model_validate(sizes | shared)
