"""The rules that prune ops. Each maps logits and a live mask, by edge and op, to a new mask."""

import numpy as np

from edgenas.algorithms.darts.optimizers import REWARD_BOUND
from edgenas.spaces.darts.cells import EDGES_PER_NODE
from edgenas.spaces.darts.layout import NONE, OPS, list_edges

_MAX_PRUNED_PER_CELL = 3


def apply_wipeout(
    logits: np.ndarray, live: np.ndarray, learning_rate: float, remaining_updates: int
) -> np.ndarray:
    """Prune each op that can no longer overtake its edge's best op, as in XNAS.

    The best op other than `none` always survives.
    """
    scores = np.where(live, logits, -np.inf)
    max_gain = 2 * learning_rate * REWARD_BOUND * remaining_updates
    survivors = scores >= scores.max(axis=1, keepdims=True) - max_gain
    scores[:, NONE] = -np.inf
    survivors[np.arange(len(scores)), scores.argmax(axis=1)] = True
    return survivors & live


def select_top_ops(logits: np.ndarray, live: np.ndarray, op_count: int) -> np.ndarray:
    """Retain the best `op_count` live ops on each edge, `none` included, as in P-DARTS."""
    ranks = np.argsort(np.argsort(np.where(live, -logits, np.inf), kind="stable"))
    return live & (ranks < op_count)


def prune_weakest_ops(logits: np.ndarray, live: np.ndarray, node_count: int) -> np.ndarray:
    """Prune the ops that are furthest below their edge's mean logit, as in ECoProNAS.

    Each node retains two edges with an op other than `none`, and `none` is never pruned. Only
    convolutions free parameters for new cells, so at most one parameter-free op is pruned.
    """
    means = (logits * live).sum(axis=1, keepdims=True) / live.sum(axis=1, keepdims=True)
    margins = logits - means
    edge_nodes = np.array([node for node, _ in list_edges(node_count)])
    is_real = live & (np.arange(live.shape[1]) != NONE)
    weak_ops = np.argwhere(is_real & (logits < means)).tolist()
    survivors, pruned_count, has_pruned_parameter_free = live.copy(), 0, False
    for edge, op in sorted(weak_ops, key=lambda index: margins[index[0], index[1]]):
        is_parameter_free = "conv" not in OPS[op]
        if is_parameter_free and has_pruned_parameter_free:
            continue
        is_real[edge, op] = False
        if is_real[edge_nodes == edge_nodes[edge]].any(axis=1).sum() < EDGES_PER_NODE:
            is_real[edge, op] = True
            continue
        survivors[edge, op] = False
        pruned_count += 1
        has_pruned_parameter_free |= is_parameter_free
        if pruned_count == _MAX_PRUNED_PER_CELL:
            break
    return survivors
