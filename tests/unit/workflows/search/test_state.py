import numpy as np
import pytest

from edgenas.core.clock import Clock
from edgenas.core.records import MemoryUsage, Schedule, Score
from edgenas.runs.events import CandidateEvent, HalvingScheduleEvent, PilotEvent, ProbeEvent
from edgenas.spaces.edge.space import EdgeSpace
from edgenas.workflows.search.state import SearchState
from edgenas.workflows.search.time_budget import TimeBudget, TrainingCostSample
from tests.support.fake_executor import FakeTime
from tests.support.latency import create_latency

MEMORY = MemoryUsage(kind="RAM", budget_bytes=1, limit_bytes=1, used_bytes=1, peak_bytes=1)


def test_throughput_drop_does_not_lower_max_latency_below_an_accepted_candidate():
    space, rng, clock = EdgeSpace([(32, 32)], 8), np.random.default_rng(0), Clock(FakeTime())
    clock.limit_s = 300
    time_budget = TimeBudget(clock, train_count=50_000, final_epochs=None)
    time_budget.record_cost(TrainingCostSample(0.1, 2e-4, 1e9))
    state = SearchState(space, 10.0, 0, time_budget, [])
    state.apply_event(HalvingScheduleEvent(epochs=(1.0,)))

    def apply_probe(latency_ms):
        """Return the fields that the probe shares with a later `candidate` event."""
        fields = {"genotype": space.sample_genotype(rng), "latency": create_latency(latency_ms)}
        fields |= {"params": 1, "macs": 10**9, "stages": [], "cost_s": 1}
        probe = ProbeEvent(event="probe", source="prior", predicted_ms=None, memo={}, **fields)
        state.apply_event(probe)
        return fields

    def apply_candidate(latency_ms, seconds_per_image):
        event = CandidateEvent(
            id=len(state.candidate_ids),
            architecture={},
            summary="",
            score=Score(error=0.3, standard_error=0, ranking_key=1, loss=1, images=9, epochs=1),
            weights="",
            schedule=Schedule(epochs=1, batch_size=8),
            parent=None,
            seconds_per_image=seconds_per_image,
            memory=MEMORY,
            **apply_probe(latency_ms),
        )
        state.apply_event(event)

    genotype = apply_probe(0.01)["genotype"]
    state.apply_event(PilotEvent(genotype=genotype, seconds_per_image=2e-5, memory=MEMORY))
    assert state.search.max_latency_ms < 10
    accepted_ms = 0.9 * state.search.max_latency_ms
    apply_candidate(accepted_ms, seconds_per_image=1)
    assert state.search.max_latency_ms == pytest.approx(accepted_ms)
    apply_candidate(5, seconds_per_image=50)
    assert state.search.max_latency_ms == pytest.approx(accepted_ms)
