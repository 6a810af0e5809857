"""ECoProNAS's growth: inserting copies of cells, with the parameters that pruning has freed."""

import functools
from collections import Counter
from collections.abc import Callable
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from edgenas.spaces.darts.cells import get_reduction_indices
from edgenas.spaces.darts.layout import Layout, MixedPlan
from edgenas.spaces.darts.supernet import Supernet

_MAX_NEW_CELLS_PER_ROUND = 2


class GrownLayout(NamedTuple):
    """A layout, and the origin of the cells that were just inserted into it."""

    layout: Layout
    parent_ids: dict[int, int]
    """By a new cell's ID, the ID of the cell that it copies."""


@functools.lru_cache(1)
def count_supernet_parameters(layout: Layout) -> int:
    """Return the parameter count of the stem and the cells."""
    return sum(map(_count_parameters, _build_meta_supernet(layout).blocks))


def select_parent_cells(
    layout: Layout,
    max_parameters: int,
    max_cells: int,
    remaining_rounds: int,
    is_within_budget: Callable[[list[int]], bool] = lambda parent_indices: True,
) -> list[int]:
    """Return the indices of the cells to copy, from the shallowest stages that the limits allow.

    No stage grows beyond its depth in a standard network of `max_cells`, unless `remaining_rounds`
    are too few to reach `max_cells`. In that case the smallest cells are copied, from any stage.
    """
    plans, supernet = layout.cells, _build_meta_supernet(layout)
    available_parameters = max_parameters - sum(map(_count_parameters, supernet.blocks))
    cell_stages = list(accumulate(int(plan.reduces) for plan in plans))
    reductions = get_reduction_indices(max_cells)
    max_depths = Counter(accumulate(int(index in reductions) for index in range(max_cells)))
    # A copy fades in from its own two inputs, so both must have its output's shape.
    copy_sizes = {
        index: _count_parameters(cell.fans) + 2 * _count_parameters(cell.previous)
        for index, cell in enumerate(supernet.mixed_cells)
        if index and not plans[index].reduces
    }
    missing_cells = max_cells - len(plans)
    parent_indices: list[int] = []
    while len(parent_indices) < min(_MAX_NEW_CELLS_PER_ROUND, missing_cells):
        depths = Counter([*cell_stages, *(cell_stages[index] for index in parent_indices)])
        candidates = [index for index, size in copy_sizes.items() if size <= available_parameters]
        candidates.sort(key=copy_sizes.__getitem__)
        if missing_cells <= _MAX_NEW_CELLS_PER_ROUND * remaining_rounds:
            candidates = [
                index
                for index in candidates
                if depths[cell_stages[index]] < max_depths[cell_stages[index]]
            ]
            candidates.sort(key=lambda index: depths[cell_stages[index]])
        feasible = (index for index in candidates if is_within_budget([*parent_indices, index]))
        if (parent_index := next(feasible, None)) is None:
            break
        parent_indices.append(parent_index)
        available_parameters -= copy_sizes.pop(parent_index)
    return parent_indices


def insert_cell_copies(layout: Layout, parent_indices: list[int]) -> GrownLayout:
    """Insert a copy after each cell in `parent_indices`.

    Each cell must have its own table of mixing weights, whose index is the cell's ID.
    """
    cells: list[MixedPlan] = []
    parent_ids: dict[int, int] = {}
    for index, plan in enumerate(layout.cells):
        cells.append(plan.model_copy(update={"is_fading_in": False}))
        if index in parent_indices:
            new_id = len(layout.cells) + len(parent_ids)
            cells.append(MixedPlan(id=new_id, reduces=False, table=new_id, is_fading_in=True))
            parent_ids[new_id] = plan.id
    live = append_parent_tables(np.array(layout.live), parent_ids)
    return GrownLayout(layout.replace_live_ops(live, cells=cells), parent_ids)


def append_parent_tables(tables: np.ndarray, parent_ids: dict[int, int]) -> np.ndarray:
    """Return `tables`, followed by a copy of the parent's table for each new cell."""
    return tables[[*range(len(tables)), *parent_ids.values()]]


def _build_meta_supernet(layout: Layout) -> Supernet:
    with torch.device("meta"):
        return Supernet(layout)


def _count_parameters(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())
