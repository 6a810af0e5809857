"""The search policy on a fake executor and a simulated clock."""

import pytest

from edgenas.core.errors import EdgenasError, EngineBuildError, InfeasibleModelError
from edgenas.device.guard import InsufficientMemoryError
from edgenas.execution.jobs import MeasureJob
from edgenas.runs.events import (
    CandidateEvent,
    DiscardedEvent,
    ExploredEvent,
    FinalistEvent,
    InfeasibleEvent,
    ProbeEvent,
    PromotionEvent,
    RungEvent,
    TrainedEvent,
    WinnerEvent,
)
from tests.support.fake_executor import SimulatedSearch, get_true_error, get_true_latency_ms

FIXED_COUNTS = {"evaluations": 8, "epochs": 2, "final_epochs": 5, "latency_budget": 1.0}


def run_search(tmp_path, executor_options=None, **options):
    return SimulatedSearch(tmp_path / "run", executor_options, **options).run()


@pytest.fixture(scope="module")
def fixed_search(tmp_path_factory):
    return run_search(tmp_path_factory.mktemp("search"), **FIXED_COUNTS)


def test_exploration_trains_the_requested_count_of_distinct_networks_within_budget(fixed_search):
    candidates = fixed_search.list_events(CandidateEvent)
    assert len({event.genotype for event in candidates}) == len(candidates) == 8
    assert max(event.latency.p50 for event in candidates) <= 0.97
    probed = {event.genotype for event in fixed_search.list_events(ProbeEvent)}
    assert len(probed) > 2 * len(candidates)
    assert {event.genotype for event in candidates} <= probed


def test_successive_halving_continues_fewer_candidates_from_their_own_weights(fixed_search):
    first_rung, second_rung = fixed_search.list_events(RungEvent)
    assert (len(first_rung.ids), len(second_rung.ids)) == (3, 2)
    assert set(second_rung.ids) < set(first_rung.ids)
    weights = {event.id: event.weights for event in fixed_search.list_events(CandidateEvent)}
    for event in fixed_search.list_events(PromotionEvent):
        assert event.parent == weights[event.id]
        assert event.score.epochs == pytest.approx([2 / 3, 2][event.rung])
        weights[event.id] = event.weights


def test_winner_is_timed_carefully_and_then_trained_for_final_epochs(fixed_search):
    winner = fixed_search.state.get_candidate()
    assert fixed_search.list_events(FinalistEvent, id=winner.id)
    assert winner.final and winner.score.epochs == pytest.approx(2 + 5)


def test_promotion_follows_the_ranking_key_and_not_the_error_or_the_loss(tmp_path):
    reversed_key = {"get_ranking_key": lambda job, error: 1e-300**error}
    search = run_search(tmp_path, reversed_key, **FIXED_COUNTS)
    by_error = sorted(search.list_events(CandidateEvent), key=lambda event: event.score.error)
    promoted_ids = search.list_events(RungEvent)[0].ids
    assert by_error[-1].id in promoted_ids and by_error[0].id not in promoted_ids


def test_candidate_that_misses_the_budget_when_timed_carefully_does_not_win(tmp_path, fixed_search):
    usual_winner = fixed_search.state.get_candidate().architecture

    def get_latency_ms(job):
        is_slow = job.careful and job.architecture == usual_winner
        return 5.0 if is_slow else get_true_latency_ms(job.architecture)

    search = run_search(tmp_path, {"get_latency_ms": get_latency_ms}, **FIXED_COUNTS)
    winner = search.state.get_candidate()
    assert winner.architecture != usual_winner and winner.latency.p50 <= 0.97


def test_search_fails_if_every_careful_timing_misses_the_budget(tmp_path):
    def get_latency_ms(job):
        return 5.0 if job.careful else get_true_latency_ms(job.architecture)

    search = SimulatedSearch(tmp_path / "run", {"get_latency_ms": get_latency_ms}, **FIXED_COUNTS)
    with pytest.raises(EdgenasError, match="No candidate both trained and met the budget"):
        search.run()
    fastest_ms = min(event.latency.p50 for event in search.list_events(ProbeEvent))
    assert search.list_events(CandidateEvent)[-1].latency.p50 == fastest_ms
    assert not search.list_events(WinnerEvent)


def test_memory_failures_lower_the_latency_of_later_candidates(tmp_path):
    def get_error(job, epochs):
        if get_true_latency_ms(job.architecture) > 0.3:
            raise InsufficientMemoryError("It does not fit.")
        return get_true_error(job.architecture, epochs)

    search = run_search(tmp_path, {"get_error": get_error}, **FIXED_COUNTS)
    assert 1 <= len(search.list_events(InfeasibleEvent, cause="memory")) <= 4
    assert len(search.state.candidates) == 8
    assert any("--memory-budget" in warning for warning in search.progress.warnings)


def test_search_stops_after_ten_consecutive_divergences(tmp_path):
    def get_error(job, epochs):
        raise InfeasibleModelError("The loss diverged.")

    search = SimulatedSearch(tmp_path / "run", {"get_error": get_error}, **FIXED_COUNTS)
    with pytest.raises(EdgenasError, match=r"No network could be trained.*diverged"):
        search.run()
    assert len(search.executor.train_jobs) == 10


def test_final_training_that_scores_worse_is_discarded(tmp_path):
    def get_error(job, epochs):
        return 0.9 if job.schedule.test_transforms else get_true_error(job.architecture, epochs)

    search = run_search(tmp_path, {"get_error": get_error}, **FIXED_COUNTS)
    (discarded,) = search.list_events(DiscardedEvent)
    winner = search.state.get_candidate()
    assert discarded.id == winner.id and not search.list_events(TrainedEvent)
    assert not winner.final and winner.score.error < 0.9
    assert "10.0% validation accuracy" in search.progress.warnings[-1]


@pytest.mark.slow
@pytest.mark.parametrize("limit_s", [30, 120])
def test_time_limit_is_filled_and_mostly_goes_to_the_final_training(tmp_path, limit_s):
    search = run_search(tmp_path, time=limit_s, latency_budget=1.0)
    assert 0.97 * limit_s < search.clock.elapsed_s <= limit_s
    (explored,), (trained,) = search.list_events(ExploredEvent), search.list_events(TrainedEvent)
    assert explored.elapsed_s < 0.25 * limit_s and trained.cost_s > 0.6 * limit_s
    assert search.list_events(PromotionEvent)


def test_short_time_limit_keeps_candidates_far_below_a_large_budget(tmp_path):
    search = run_search(tmp_path, time=10, evaluations=4, latency_budget=500)
    assert max(candidate.latency.p50 for candidate in search.state.candidates.values()) < 10
    assert any("A longer --time" in warning for warning in search.progress.warnings)


@pytest.mark.slow
def test_builds_stay_within_their_time_and_the_winner_is_built(tmp_path):
    search = run_search(tmp_path, {"build_s": 10}, time=600, evaluations=10, latency_budget=1.0)
    builds = [job for job in search.executor.jobs if isinstance(job, MeasureJob) and job.timed]
    assert 5 <= len(builds) <= 0.3 * 600 / 10
    assert len(search.list_events(ProbeEvent, event="estimate")) > len(builds)
    assert search.state.get_candidate().latency.p50 <= 0.97


def test_network_that_does_not_build_is_never_trained_or_built_again(tmp_path):
    failed = []

    def get_latency_ms(job):
        if not failed or job.architecture == failed[0]:
            failed.append(job.architecture)
            raise EngineBuildError("TensorRT failed.")
        return get_true_latency_ms(job.architecture)

    search = run_search(tmp_path, {"get_latency_ms": get_latency_ms}, **FIXED_COUNTS)
    assert len(failed) == len(search.list_events(InfeasibleEvent, cause="build")) == 1
    assert failed[0] not in [job.architecture for job in search.executor.train_jobs]


def test_concurrent_trainers_complete_out_of_order_and_finish_exploring_sooner(
    tmp_path, fixed_search
):
    search = run_search(
        tmp_path, {"trainer_count": 3, "worker_slowdowns": (2, 1, 0.5)}, **FIXED_COUNTS
    )
    candidates = search.list_events(CandidateEvent)
    submitted = [job.architecture for job in search.executor.train_jobs[:8]]
    completed = [event.architecture for event in candidates]
    assert completed != submitted and all(architecture in submitted for architecture in completed)
    assert len({event.genotype for event in candidates}) == 8
    assert search.executor.max_concurrent_trainings == 3
    serial_s = fixed_search.list_events(ExploredEvent)[0].elapsed_s
    assert search.list_events(ExploredEvent)[0].elapsed_s < 0.8 * serial_s


@pytest.mark.parametrize(
    "event_type", [ProbeEvent, CandidateEvent, RungEvent, PromotionEvent, WinnerEvent]
)
def test_resume_gives_the_events_of_an_uninterrupted_search(tmp_path, fixed_search, event_type):
    class Crash(BaseException):
        pass

    def crash(event, state):
        if isinstance(event, event_type):
            raise Crash

    def get_comparable_events(search):
        timings = {"elapsed_s", "cost_s"}
        return [event.model_dump(exclude=timings) for event in search.journal.events]

    interrupted = SimulatedSearch(tmp_path / "run", **FIXED_COUNTS)
    interrupted.on_event = crash
    with pytest.raises(Crash):
        interrupted.run()
    resumed = run_search(tmp_path, **FIXED_COUNTS)
    assert get_comparable_events(resumed) == get_comparable_events(fixed_search)
    job_count = len(interrupted.executor.jobs) + len(resumed.executor.jobs)
    assert job_count == len(fixed_search.executor.jobs)
