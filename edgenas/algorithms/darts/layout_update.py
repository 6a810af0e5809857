"""The layout changes at the end of an epoch, which prune ops and may add cells."""

from collections.abc import Callable
from functools import partial

import numpy as np

from edgenas.algorithms.darts import elimination, growth
from edgenas.algorithms.darts.budget import LatencyBudget
from edgenas.algorithms.darts.config import OP_COUNTS_AFTER_STAGE, SupernetSearchConfig
from edgenas.algorithms.darts.initial_layout import create_initial_layout
from edgenas.spaces.darts.layout import Layout


def wipe_out_ops(
    layout: Layout, logits: np.ndarray, learning_rate: float, remaining_updates: int
) -> Layout:
    """Return the layout after XNAS's wipeout."""
    rule = partial(
        elimination.apply_wipeout, learning_rate=learning_rate, remaining_updates=remaining_updates
    )
    return _prune_tables(layout, logits, rule)


def create_stage_layout(
    layout: Layout,
    logits: np.ndarray,
    config: SupernetSearchConfig,
    stage: int,
    budget: LatencyBudget | None,
) -> Layout:
    """Return the layout of P-DARTS's `stage`, as deep as `config` and `budget` allow."""
    rule = partial(elimination.select_top_ops, op_count=OP_COUNTS_AFTER_STAGE[stage - 1])
    live = np.array(_prune_tables(layout, logits, rule).live)
    for depth in range(config.get_stage_depth(stage), len(layout.cells) - 1, -1):
        stage_layout = create_initial_layout(config, layout.input_size, depth, live)
        if budget is None or budget.is_satisfied(stage_layout, logits):
            break
    return stage_layout.model_copy(update={"drops_skips": True})


def prune_and_grow(
    layout: Layout,
    logits: np.ndarray,
    config: SupernetSearchConfig,
    remaining_rounds: int,
    budget: LatencyBudget | None,
) -> growth.GrownLayout:
    """Return the layout after a round of ECoProNAS. It has at most the initial parameter count."""
    rule = partial(elimination.prune_weakest_ops, node_count=layout.nodes)
    pruned_layout = _prune_tables(layout, logits, rule)

    def is_within_budget(parent_indices: list[int]) -> bool:
        if budget is None:
            return True
        grown_layout, parent_ids = growth.insert_cell_copies(pruned_layout, parent_indices)
        return budget.is_satisfied(grown_layout, growth.append_parent_tables(logits, parent_ids))

    initial_layout = create_initial_layout(config, layout.input_size)
    max_parameters = growth.count_supernet_parameters(initial_layout)
    parent_indices = growth.select_parent_cells(
        pruned_layout, max_parameters, config.max_cells, remaining_rounds, is_within_budget
    )
    return growth.insert_cell_copies(pruned_layout, parent_indices)


def _prune_tables(
    layout: Layout, logits: np.ndarray, rule: Callable[[np.ndarray, np.ndarray], np.ndarray]
) -> Layout:
    return layout.replace_live_ops(np.array(list(map(rule, logits, np.array(layout.live)))))
