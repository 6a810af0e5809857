"""The acceptance function: order individuals by Pareto rank, then by the multi-objective norm."""

from collections.abc import Sequence

import moocore
import numpy as np

from edgenas.algorithms.cultural.problem import Individual

_AUGMENTATION_WEIGHT = 0.05


def stack_objectives(individuals: Sequence[Individual]) -> np.ndarray:
    """Return an array with one row of (error, latency_ms) per individual."""
    return np.array([individual[1:] for individual in individuals], float).reshape(-1, 2)


def find_pareto_front(individuals: Sequence[Individual]) -> list[Individual]:
    """Return the non-dominated individuals, fastest first. Of exact ties, only the first counts."""
    if not individuals:
        return []
    indices = np.flatnonzero(moocore.is_nondominated(stack_objectives(individuals))).tolist()
    return sorted((individuals[index] for index in indices), key=lambda member: member.latency_ms)


def compute_multi_objective_norm(
    points: np.ndarray, intervals: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """Return the augmented Chebyshev distance from each point to the ideal point.

    The two rows of `intervals` are the ideal point and the nadir point.
    """
    ideal, nadir = intervals
    distances = weights * (points - ideal) / np.where(nadir > ideal, nadir - ideal, 1)
    return distances.max(axis=1) + _AUGMENTATION_WEIGHT * distances.sum(axis=1)


def rank_individuals(
    individuals: Sequence[Individual],
    intervals: np.ndarray,
    weights: np.ndarray,
    max_latency_ms: float,
) -> list[Individual]:
    """Sort best first: by latency above `max_latency_ms`, then Pareto rank, then norm."""
    points = stack_objectives(individuals)
    excess_ms = np.maximum(points[:, 1] - max_latency_ms, 0)
    norms = compute_multi_objective_norm(points, intervals, weights)
    order = np.lexsort((norms, moocore.pareto_rank(points), excess_ms))
    return [individuals[index] for index in order]
