import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from edgenas.algorithms.darts.derivation import compute_op_scores, derive_network
from edgenas.spaces.darts.layout import NONE, OPS, SKIP
from tests.support.supernets import (
    SLOWEST_OP,
    create_batch,
    create_budget,
    create_layout,
    create_slow_logits,
    create_supernet_trainer,
)


@settings(max_examples=15)
@given(st.integers(0, 99), st.sampled_from(["pdarts", "ecopronas"]), st.floats(0.7, 1))
def test_derived_network_uses_most_of_the_budget_within_the_skip_limit(seed, algorithm, fraction):
    layout = create_layout(algorithm)
    logits = create_slow_logits(layout, seed)
    unconstrained = derive_network(layout, compute_op_scores(layout, logits), 2)
    assert create_budget(1e9).derive_within_limit(layout, logits) == unconstrained
    budget = create_budget(fraction * create_budget(1).predict_latency_ms(unconstrained))
    network = budget.derive_within_limit(layout, logits)
    assert 0.8 * budget.limit_ms < budget.predict_latency_ms(network) <= budget.limit_ms
    for plan in network.list_cell_plans():
        assert plan.reduces or [op for op, _ in plan.edges].count(OPS[SKIP]) <= 2


def test_derived_network_has_pruned_ops_only_if_live_ops_exceed_the_budget():
    live = np.isin(range(len(OPS)), (NONE, SLOWEST_OP, OPS.index("sep_conv_3x3")))
    layout = create_layout("ecopronas")
    layout = layout.replace_live_ops(np.broadcast_to(live, np.shape(layout.live)))
    logits = create_slow_logits(layout)
    unconstrained_ms = create_budget(1).predict_derived_ms(layout, logits)

    def derive_ops(limit_ms):
        plans = create_budget(limit_ms).derive_within_limit(layout, logits).list_cell_plans()
        return {op for plan in plans for op, _ in plan.edges}

    assert derive_ops(0.95 * unconstrained_ms) == {"sep_conv_3x3", "sep_conv_5x5"}
    assert OPS[SKIP] in derive_ops(0.6 * unconstrained_ms)


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["darts", "ecopronas"])
def test_penalties_affect_the_architecture_step_only_over_the_budget(algorithm):
    def run_step(limit_ms):
        trainer = create_supernet_trainer(algorithm, batch_size=4)
        layout = trainer.supernet.layout
        penalties = create_budget(limit_ms).compute_penalties(layout, trainer.get_logits())
        trainer.penalties.copy_(torch.from_numpy(penalties))
        trainer.create_step_runners(lambda report: None)
        if algorithm == "ecopronas":
            trainer.architecture_optimizer.param_groups[0]["lr"].fill_(0.1)
        with trainer.activate():
            trainer.architecture_runner.run_step(lambda: create_batch(4), 0)
        return trainer.get_logits().mean(axis=(0, 1)), penalties

    (unpenalized, zero_penalties), (penalized, _) = run_step(1e3), run_step(0.1)
    assert not zero_penalties.any()
    assert penalized[SLOWEST_OP] < unpenalized[SLOWEST_OP] and penalized[SKIP] > unpenalized[SKIP]
