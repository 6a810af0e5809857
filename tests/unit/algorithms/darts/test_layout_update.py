import numpy as np
import pytest

from edgenas.algorithms.darts import growth
from edgenas.algorithms.darts.initial_layout import create_initial_layout
from edgenas.algorithms.darts.layout_update import create_stage_layout, prune_and_grow
from tests.support.supernets import (
    create_budget,
    create_config,
    create_layout,
    create_slow_logits,
    prune_randomly,
)


@pytest.mark.slow
def test_prune_and_grow_reaches_20_cells_in_11_rounds_when_pools_are_weakest():
    config, rng = create_config("ecopronas", channels=8), np.random.default_rng(0)
    layout = create_initial_layout(config, (32, 32))
    logits, max_parameters = (
        np.zeros(np.shape(layout.live)),
        growth.count_supernet_parameters(layout),
    )
    for remaining_rounds in range(10, -1, -1):
        logits = logits + rng.normal(size=logits.shape) - 2 * np.isin(range(8), (1, 2, 6))
        layout, parent_ids = prune_and_grow(layout, logits, config, remaining_rounds, None)
        logits = growth.append_parent_tables(logits, parent_ids)
        assert growth.count_supernet_parameters(layout) <= max_parameters and len(parent_ids) <= 2
    assert len(layout.cells) == 20


@pytest.mark.parametrize(("budget_factor", "expected_count"), [(1.02, 0), (1.18, 1), (2, 2)])
def test_prune_and_grow_adds_cells_only_within_the_budget(budget_factor, expected_count):
    layout = prune_randomly(create_layout("ecopronas", 8))
    logits = create_slow_logits(layout)
    budget = create_budget(budget_factor * create_budget(1).predict_derived_ms(layout, logits))
    _, parent_ids = prune_and_grow(layout, logits, create_config("ecopronas"), 9, budget)
    assert len(parent_ids) == expected_count


@pytest.mark.parametrize(("budget_factor", "expected_depth"), [(0.5, 5), (1.5, 7), (9, 11)])
def test_create_stage_layout_deepens_only_within_the_budget(budget_factor, expected_depth):
    layout = create_layout("pdarts", 5)
    logits = create_slow_logits(layout)
    budget = create_budget(budget_factor * create_budget(1).predict_derived_ms(layout, logits))
    stage_layout = create_stage_layout(layout, logits, create_config("pdarts"), 1, budget)
    assert len(stage_layout.cells) == expected_depth
