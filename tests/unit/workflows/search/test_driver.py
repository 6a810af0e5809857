"""How the measured latencies determine the winner of `run_cultural_search`."""

import pytest

from edgenas.runs.events import FinalistEvent
from tests.support.fake_executor import SimulatedSearch, get_true_latency_ms

OPTIONS = {"evaluations": 5, "epochs": 1, "final_epochs": 0, "latency_budget": 1.0}


def run_search(path, get_latency_ms):
    return SimulatedSearch(path, {"get_latency_ms": get_latency_ms}, **OPTIONS).run()


@pytest.mark.slow
def test_winner_is_repeatable_and_depends_on_the_latencies(tmp_path):
    def get_latency_from_weights(job):
        return get_true_latency_ms(job.architecture)

    def get_latency_from_depth(job):
        return sum(stage["depth"] for stage in job.architecture["stages"]) / 4.5

    winner = run_search(tmp_path / "first", get_latency_from_weights).state.get_candidate()
    repeated_winner = run_search(
        tmp_path / "second", get_latency_from_weights
    ).state.get_candidate()
    other_winner = run_search(tmp_path / "other", get_latency_from_depth).state.get_candidate()
    assert winner == repeated_winner and winner.architecture != other_winner.architecture
    assert max(winner.latency.p50, other_winner.latency.p50) <= 1


def test_winner_meets_the_budget_when_every_careful_timing_is_slower(tmp_path):
    def get_latency_ms(job):
        return get_true_latency_ms(job.architecture) * (9 if job.careful else 1)

    search = run_search(tmp_path / "run", get_latency_ms)
    winner = search.state.get_candidate()
    assert search.list_events(FinalistEvent)[0].latency.p50 > 1
    assert winner.latency.p50 == pytest.approx(9 * get_true_latency_ms(winner.architecture))
    assert winner.latency.p50 <= 1 and not winner.final
