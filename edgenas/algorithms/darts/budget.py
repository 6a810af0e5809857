"""Keeping the derived network within a latency budget, with a linear model of op latencies."""

import bisect
import math

import numpy as np
from pydantic import Field

from edgenas.algorithms.darts.derivation import compute_op_scores, derive_network
from edgenas.core.records import Record
from edgenas.spaces.darts.costs import estimate_network_work, estimate_op_work
from edgenas.spaces.darts.layout import OPS, Layout, list_edges
from edgenas.spaces.darts.spec import DartsSpec

# The loss for a latency of `limit_ms`, when the derived network takes e times `limit_ms`.
_PENALTY_SCALE = 2.0
# The score that an op loses if it takes all of `limit_ms`. At the largest, only latency counts.
_PENALTY_WEIGHTS = (0.0, *np.geomspace(1e-3, 1e9, 600))
_PRUNED_SCORE = -1e4


class LatencyBudget(Record):
    """A latency limit, and the model that predicts a cell network's latency."""

    limit_ms: float
    coefficients_ms: tuple[float, ...] = Field(
        validation_alias="prices_ms", serialization_alias="prices_ms"
    )
    """The latency coefficient of each amount in a cell network's workload."""
    max_skips: int | None = Field(validation_alias="most_skips", serialization_alias="most_skips")
    """The maximum number of skip connections in a normal cell."""

    def predict_latency_ms(self, network: DartsSpec) -> float:
        """Return the predicted latency of `network`."""
        return float(estimate_network_work(network) @ self.coefficients_ms)

    def predict_derived_ms(self, layout: Layout, logits: np.ndarray) -> float:
        """Return the predicted latency of the network that `logits` select, without a penalty."""
        return self.predict_latency_ms(
            derive_network(layout, compute_op_scores(layout, logits), self.max_skips)
        )

    def is_satisfied(self, layout: Layout, logits: np.ndarray) -> bool:
        return self.predict_derived_ms(layout, logits) <= self.limit_ms

    def predict_op_ms(self, layout: Layout) -> np.ndarray:
        """Return latencies by table, edge and op, summed over the cells that use each table."""
        latencies_ms = np.zeros(np.shape(layout.live))
        edges = list_edges(layout.nodes)
        for plan, shape in zip(layout.cells, layout.list_cell_shapes(), strict=True):
            workloads = [[estimate_op_work(op, source, shape) for op in OPS] for _, source in edges]
            latencies_ms[plan.table] += np.array(workloads) @ self.coefficients_ms
        return latencies_ms

    def compute_penalties(self, layout: Layout, logits: np.ndarray) -> np.ndarray:
        """Return the loss per unit of each mixing weight. It is 0 while the budget is satisfied.

        Each is relative to the mean of its edge's ops without `none`. Otherwise, all the weight
        would move to `none`.
        """
        log_excess = max(math.log(self.predict_derived_ms(layout, logits) / self.limit_ms), 0)
        is_real = layout.get_selectable_ops()
        fractions = is_real * self.predict_op_ms(layout) / self.limit_ms
        means = fractions.sum(axis=-1, keepdims=True) / is_real.sum(axis=-1, keepdims=True).clip(1)
        return _PENALTY_SCALE * log_excess * is_real * (fractions - means)

    def derive_within_limit(self, layout: Layout, logits: np.ndarray) -> DartsSpec:
        """Return the network within the limit that loses the least score, or else the fastest."""
        scores = np.maximum(compute_op_scores(layout, logits), _PRUNED_SCORE)
        fractions = self.predict_op_ms(layout) / self.limit_ms

        def derive_with_penalty(weight: float) -> DartsSpec:
            return derive_network(layout, scores - weight * fractions, self.max_skips)

        def is_within_limit(weight: float) -> bool:
            return self.predict_latency_ms(derive_with_penalty(weight)) <= self.limit_ms

        if is_within_limit(0):
            return derive_with_penalty(0)
        last_index = len(_PENALTY_WEIGHTS) - 1
        index = bisect.bisect_left(_PENALTY_WEIGHTS, True, hi=last_index, key=is_within_limit)
        return derive_with_penalty(_PENALTY_WEIGHTS[index])
