"""The acceptance function."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from edgenas.algorithms.cultural.acceptance import (
    compute_multi_objective_norm,
    find_pareto_front,
    rank_individuals,
)
from edgenas.algorithms.cultural.problem import Individual


def test_multi_objective_norm_matches_worked_example():
    intervals = np.array([[0.1, 1.0], [0.3, 5.0]])
    norm = compute_multi_objective_norm(np.array([[0.2, 2.0]]), intervals, np.array([0.5, 0.5]))
    assert norm == pytest.approx(0.25 + 0.05 * (0.25 + 0.125))


def test_rank_individuals_sorts_by_budget_rank_and_norm():
    points = {"over": (0.0, 9), "dominated": (0.21, 2.1), "extreme": (0.3, 1), "knee": (0.2, 2)}
    individuals = [Individual(name, *point) for name, point in points.items()]
    ranked = rank_individuals(individuals, np.array([[0.1, 1], [0.3, 5]]), np.array([0.5, 0.5]), 5)
    assert [item.genotype for item in ranked] == ["knee", "extreme", "dominated", "over"]


@given(st.sets(st.tuples(st.integers(0, 9), st.integers(0, 9)), min_size=1))
def test_find_pareto_front_matches_brute_force(points):
    front = find_pareto_front([Individual((), *point) for point in points])
    dominated = {p for p in points for q in points if q != p and q[0] <= p[0] and q[1] <= p[1]}
    assert {item[1:] for item in front} == points - dominated
