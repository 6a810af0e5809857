import math

import pytest

from edgenas.algorithms.winner import select_winner
from edgenas.core.records import Candidate, Score
from tests.support.latency import create_latency


def create_candidate(summary, error, ranking_key, latency_ms):
    score = Score(
        error=error, standard_error=0.01, ranking_key=ranking_key, loss=1, images=1000, epochs=1
    )
    return Candidate(
        id=0,
        architecture={},
        summary=summary,
        params=1,
        macs=1,
        latency=create_latency(latency_ms),
        score=score,
        weights="",
        stages=[],
    )


CANDIDATES = [
    create_candidate("lowest error", 0.100, 0.50, 3.0),
    create_candidate("tied, lower ranking key", 0.105, 0.45, 2.5),
    create_candidate("tied, lower latency", 0.108, 0.55, 2.0),
    create_candidate("not tied", 0.130, 0.10, 1.0),
]


@pytest.mark.parametrize(
    ("budget_ms", "expected_summary"),
    [(4, "tied, lower ranking key"), (math.inf, "tied, lower latency"), (1.5, "not tied")],
)
def test_select_winner_breaks_ties_within_one_standard_error(budget_ms, expected_summary):
    winner = select_winner(CANDIDATES, budget_ms, lambda candidate: candidate.latency.p50)
    assert winner.summary == expected_summary


def test_select_winner_returns_none_without_a_finite_latency_within_the_budget():
    assert select_winner(CANDIDATES, 0.5, lambda candidate: candidate.latency.p50) is None
    assert select_winner(CANDIDATES, math.inf, lambda candidate: math.inf) is None
