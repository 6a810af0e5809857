import math

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from edgenas.algorithms.darts.derivation import derive_wires
from edgenas.algorithms.darts.elimination import apply_wipeout, prune_weakest_ops, select_top_ops
from edgenas.spaces.darts.layout import NONE, OPS, SKIP, list_edges


def test_wipeout_prunes_ops_that_cannot_overtake_the_best():
    """At a learning rate of ln 2, an op can gain a factor of 4 on the best op in each update."""
    logits = np.log([[1, 64, 17, 15, 3.9, 999], [900, 1, 2, 1, 1, 1]])
    live = np.array([[1, 1, 1, 1, 1, 0], [1] * 6], bool)
    survivors = [apply_wipeout(logits, live, math.log(2), count).tolist() for count in (1, 2, 5)]
    assert survivors[0] == [[0, 1, 1, 0, 0, 0], [1, 0, 1, 0, 0, 0]]
    assert survivors[1][0] == [0, 1, 1, 1, 0, 0] and survivors[2] == live.tolist()


def test_select_top_ops_ignores_pruned_ops():
    live = np.array([[1, 1, 0, 1, 1]], bool)
    assert select_top_ops(np.array([[5, 1, 9, 3, 2]]), live, 2).tolist() == [[1, 0, 0, 1, 0]]


@given(st.integers(0, 999), st.integers(2, 4))
def test_prune_weakest_ops_always_leaves_a_derivable_cell(seed, node_count):
    rng, edges = np.random.default_rng(seed), list_edges(node_count)
    live = np.ones((len(edges), len(OPS)), bool)
    for _ in range(40):
        logits = rng.normal(size=live.shape)
        logits[:, NONE] += 3
        survivors = prune_weakest_ops(logits, live, node_count)
        assert not (survivors > live).any() and (live > survivors).sum() <= 3
        if live.all():
            margins = (logits - logits.mean(axis=1, keepdims=True))[:, 1:]
            prunable_margins = np.append(margins[:, :SKIP].min(), margins[:, SKIP:])
            assert sorted(margins[~survivors[:, 1:]]) == sorted(prunable_margins)[:3]
        live = survivors
    wires = derive_wires(np.where(live, rng.random(live.shape), -np.inf), node_count, max_skips=2)
    for index, (op, source) in enumerate(wires):
        assert live[edges.index((2 + index // 2, source)), OPS.index(op)]
