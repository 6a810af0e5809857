"""Deriving a discrete network from a supernet's logits."""

import numpy as np
from scipy.special import log_softmax

from edgenas.spaces.darts.cells import EDGES_PER_NODE, INPUT_STATES, Wire
from edgenas.spaces.darts.layout import NONE, OPS, SKIP, Layout, list_edges
from edgenas.spaces.darts.spec import DartsSpec

# Below every live op's score, so that a skip over the limit is selected only as a last resort.
_EXCESS_SKIP_SCORE = -1e30
_TIE_BREAK_NOISE = 1e-9


def compute_op_scores(layout: Layout, logits: np.ndarray) -> np.ndarray:
    """Return the log mixing weights, with noise so that ties do not go to the first op."""
    noise = _TIE_BREAK_NOISE * np.random.default_rng(0).random(logits.shape)
    return log_softmax(np.where(layout.live, logits + noise, -np.inf), axis=-1)


def derive_wires(scores: np.ndarray, node_count: int, max_skips: int | None = None) -> list[Wire]:
    """Return each node's two best edges, each with its best op other than `none`.

    `scores` is indexed by edge and op.
    """
    scores, edges = scores.copy(), list_edges(node_count)
    scores[:, NONE] = -np.inf
    while True:
        best_ops, edge_scores, selected_edges = scores.argmax(axis=1), scores.max(axis=1), []
        for node in range(INPUT_STATES, INPUT_STATES + node_count):
            incoming = [index for index, (target, _) in enumerate(edges) if target == node]
            incoming.sort(key=lambda edge: -edge_scores[edge])
            selected_edges += sorted(incoming[:EDGES_PER_NODE])
        skips = [edge for edge in selected_edges if best_ops[edge] == SKIP]
        replaceable_skips = [edge for edge in skips if edge_scores[edge] > _EXCESS_SKIP_SCORE]
        if max_skips is None or len(skips) <= max_skips or not replaceable_skips:
            return [(OPS[best_ops[edge]], edges[edge][1]) for edge in selected_edges]
        weakest_skip = min(replaceable_skips, key=lambda edge: edge_scores[edge])
        scores[weakest_skip, SKIP] = _EXCESS_SKIP_SCORE


def derive_network(layout: Layout, scores: np.ndarray, max_skips: int | None) -> DartsSpec:
    """Return the best network by `scores`, with the supernet's depth and width."""
    normal_tables = {plan.table for plan in layout.cells if not plan.reduces}
    wires_by_table = [
        derive_wires(table_scores, layout.nodes, max_skips if table in normal_tables else None)
        for table, table_scores in enumerate(scores)
    ]
    if layout.shares_mixtures:
        return layout.create_shared_spec(*wires_by_table)
    return layout.create_spec([wires_by_table[plan.table] for plan in layout.cells])
