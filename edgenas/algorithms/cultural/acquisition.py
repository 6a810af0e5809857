"""The acquisition function: a candidate's expected hypervolume improvement."""

from typing import NamedTuple

import numpy as np
from scipy.special import ndtr

from edgenas.algorithms.cultural.acceptance import stack_objectives
from edgenas.algorithms.cultural.problem import Generation, Individual

# The weight of lowering the best error. Lowering the error along the whole front has weight 1.
_BEST_ERROR_WEIGHT = 0.6
_BEST_ERROR_WEIGHT_WITH_BUDGET = 3.0


class ErrorDistribution(NamedTuple):
    """The predicted error of each candidate: `offset` plus a log-normal variable."""

    offset: float
    log_mean: np.ndarray
    log_std: np.ndarray

    def compute_expected_improvement(self, levels: np.ndarray) -> np.ndarray:
        """Return E[max(level - error, 0)], with a row per candidate and a column per level."""
        margins = np.maximum(levels - self.offset, 1e-300)
        mean, std = self.log_mean[:, None], self.log_std[:, None]
        z = (np.log(margins) - mean) / std
        return margins * ndtr(z) - np.exp(np.minimum(mean + std**2 / 2, 50)) * ndtr(z - std)


def compute_hypervolume_improvement(
    distribution: ErrorDistribution,
    latencies_ms: np.ndarray,
    front: list[Individual],
    generation: Generation,
) -> np.ndarray:
    """Return each candidate's expected hypervolume improvement over `front`.

    With a latency budget, the latency axis is weighted towards the budget. The last axis of
    `latencies_ms` indexes the candidates of `distribution`.
    """
    errors, front_ms = stack_objectives(front).T
    median_error = np.median([individual.error for individual in generation.individuals])
    # The front as a step function, with one more step to the left of its fastest member.
    levels = np.concatenate([[max(errors[0] + 0.1 * np.ptp(errors), median_error)], errors])
    if generation.has_budget:
        best_error_weight = _BEST_ERROR_WEIGHT_WITH_BUDGET
        corners, starts = ((ms / generation.max_latency_ms) ** 2 for ms in (front_ms, latencies_ms))
    else:
        best_error_weight, span_ms = _BEST_ERROR_WEIGHT, max(np.ptp(front_ms), 0.05 * front_ms[0])
        corners, starts = ((ms - front_ms[0]) / span_ms for ms in (front_ms, latencies_ms))
    left_edges, right_edges = np.append(-np.inf, corners), np.append(corners, 1)
    widths = np.maximum(right_edges - np.maximum(left_edges, starts[..., None]), 0)
    widths[..., -1] += best_error_weight
    return (widths * distribution.compute_expected_improvement(levels)).sum(axis=-1)
