"""A CA-NAS search's state. It is rebuilt from events, so a resumed search has all of it."""

import math
from collections.abc import Sequence

from edgenas.algorithms.cultural.problem import Problem
from edgenas.algorithms.cultural.search import CulturalSearch
from edgenas.algorithms.successive_halving import (
    LOSS_TO_ERROR_EXPONENT,
    HalvingSchedule,
    compute_depth_correction,
)
from edgenas.core.records import Architecture, Candidate, Genotype, Measurement
from edgenas.measurement.cost_model import WorkloadLatencyModel
from edgenas.runs.events import (
    CandidateEvent,
    Event,
    FinalistEvent,
    HalvingScheduleEvent,
    InfeasibleEvent,
    PilotEvent,
    ProbeEvent,
)
from edgenas.spaces.base import Space
from edgenas.workflows.search.time_budget import TimeBudget, TrainingCostSample

# A memory limit this many times higher than one that failed lifts the memory bound.
_MEMORY_INCREASE_FACTOR = 1.1
# However short the time, the search spans latencies up to this multiple of the lowest.
_MIN_LATENCY_RANGE = 3


class SearchState:
    def __init__(
        self,
        space: Space,
        limit_ms: float | None,
        seed: int,
        time_budget: TimeBudget,
        earlier_latencies: Sequence[tuple[Architecture, float]],
    ) -> None:
        """`earlier_latencies` are those in ms that other runs measured on this device."""
        self.space, self.time_budget = space, time_budget
        self.search = CulturalSearch(
            Problem(
                space.genes,
                space.canonicalize,
                space.compute_descriptors,
                space.sample_genotype,
                space.value_probabilities,
            ),
            latency_budget_ms=limit_ms,
            latency_model=WorkloadLatencyModel(space, earlier_latencies),
            seed=seed,
        )
        self.seed_families = space.list_seed_genotypes()
        self.baseline_families = space.list_baseline_genotypes()
        self.limit_ms = limit_ms or math.inf
        self.memory_bound_latency_ms = math.inf
        """Training a slower network is unlikely to fit in memory."""
        self.halving_schedule = HalvingSchedule(())
        self.measurements: dict[Genotype, Measurement] = {}
        """With a build budget, most have no latency."""
        self.candidate_ids: dict[Genotype, int] = {}
        self.probed: set[Genotype] = set()
        self.verified: set[Genotype] = set()
        """Timed carefully, or as a TensorRT engine."""
        self.unmeasurable: set[Genotype] = set()
        self.evaluated: set[Genotype] = set()
        self.infeasible: set[Genotype] = set()
        self.pilot_count = self.probes_since_training = 0
        self.total_probing_s = self.last_training_s = 0.0
        self._failed_limit_bytes = 0
        self._slowest_trained_ms = self._slowest_accepted_ms = 0.0

    def get_latency_ms(self, genotype: Genotype) -> float:
        """Return the measured latency, or else the predicted one."""
        return float(self.search.beliefs.domain.predict_latencies_ms([genotype])[0])

    def get_genotype(self, candidate_id: int) -> Genotype:
        return next(key for key, value in self.candidate_ids.items() if value == candidate_id)

    def get_depth(self, candidate: Candidate) -> float | None:
        return self.space.get_depth(self.get_genotype(candidate.id))

    def mark_training_submitted(self) -> None:
        """Restart the probe count now, because on a cluster the training's event comes later."""
        self.probes_since_training = 0

    def apply_event(self, event: Event) -> None:
        if isinstance(event, HalvingScheduleEvent):
            self.halving_schedule, self.probes_since_training = HalvingSchedule(event.epochs), 0
        if isinstance(event, ProbeEvent | CandidateEvent | InfeasibleEvent) and event.memo:
            self.search.set_state(event.memo)
        match event:
            case ProbeEvent():
                self._count_probe(event.genotype, event.cost_s, event.event, event.careful)
                self._apply_measurement(event.genotype, event.measurement, event.source)
            case FinalistEvent():
                self._count_probe(event.genotype, event.cost_s, "finalist", False)
                if self.measurements[event.genotype].latency is None:
                    self._apply_measurement(event.genotype, event.measurement, "prior")
            case PilotEvent() if event.genotype is not None:
                self.pilot_count += event.genotype not in self.infeasible
                self._apply_training_cost(event.genotype, event)
            case CandidateEvent() if event.genotype is not None:
                self.candidate_ids[event.genotype] = event.id
                self._apply_training_cost(event.genotype, event)
                self._apply_error(event.genotype, event.score.error, event.cost_s)
            case InfeasibleEvent() if event.genotype is not None:
                self._apply_failure(event.genotype, event)

    def _apply_failure(self, genotype: Genotype, event: InfeasibleEvent) -> None:
        self.infeasible.add(genotype)
        if event.during in ("probe", "finalist"):
            self._count_probe(genotype, event.cost_s, event.during, event.careful)
            self.unmeasurable.add(genotype)
            self.search.tell_latency(genotype, None, event.source or "prior")
            return
        self._apply_training_cost(genotype, event)
        if event.during == "candidate":
            self._apply_error(genotype, None, event.cost_s)

    def _count_probe(self, genotype: Genotype, cost_s: float, kind: str, careful: bool) -> None:
        builds = self.time_budget.builds
        if builds and kind != "estimate":
            builds.record_build(cost_s, careful=kind == "finalist")
            self.verified.add(genotype)
        else:
            self.total_probing_s += cost_s
        if careful:
            self.verified.add(genotype)
        if genotype not in self.probed:
            self.probes_since_training += 1
            self.probed.add(genotype)

    def _apply_measurement(self, genotype: Genotype, measurement: Measurement, source: str) -> None:
        self.measurements[genotype] = measurement
        if measurement.latency is None:
            self.search.tell_unmeasured(genotype, source)
        else:
            self.search.tell_latency(genotype, measurement.latency.p50, source)

    def _apply_training_cost(
        self, genotype: Genotype, event: PilotEvent | CandidateEvent | InfeasibleEvent
    ) -> None:
        """Update the search's `max_latency_ms` from a training's speed or its memory failure."""
        assert event.memory is not None
        latency_ms, time_budget = self.get_latency_ms(genotype), self.time_budget
        fastest_ms = min(self.search.beliefs.domain.measured_ms.values())
        if event.memory.limit_bytes > _MEMORY_INCREASE_FACTOR * self._failed_limit_bytes:
            self.memory_bound_latency_ms = math.inf
        if isinstance(event, InfeasibleEvent):
            if event.cause == "memory":
                # The geometric mean of this latency and the highest that is known to fit.
                fitting_ms = min(max(self._slowest_trained_ms, fastest_ms), latency_ms)
                bound_ms = math.sqrt(fitting_ms * latency_ms)
                self.memory_bound_latency_ms = min(self.memory_bound_latency_ms, bound_ms)
                self._failed_limit_bytes = event.memory.limit_bytes
        elif event.seconds_per_image:
            self._slowest_trained_ms = max(self._slowest_trained_ms, latency_ms)
            macs = self.measurements[genotype].macs
            time_budget.record_cost(TrainingCostSample(latency_ms, event.seconds_per_image, macs))
            if isinstance(event, CandidateEvent) and latency_ms <= self.search.max_latency_ms:
                self._slowest_accepted_ms = max(self._slowest_accepted_ms, latency_ms)
        if self.pilot_count or not time_budget.is_limited:
            # Keep max_latency_ms at or above the slowest accepted candidate. Otherwise a temporary
            # drop in training throughput would remove that candidate from the Pareto archive.
            min_ms = max(_MIN_LATENCY_RANGE * fastest_ms, self._slowest_accepted_ms)
            affordable_ms = max(time_budget.compute_affordable_latency_ms(), min_ms)
            max_ms = min(self.limit_ms, affordable_ms, self.memory_bound_latency_ms)
            self.search.max_latency_ms = max_ms
            time_budget.reserve_final_training(max_ms)

    def _apply_error(self, genotype: Genotype, error: float | None, cost_s: float) -> None:
        """Tell the search a first training's `error`, which is None if the training failed."""
        self.evaluated.add(genotype)
        self.probes_since_training, self.last_training_s = 0, cost_s
        # With no time limit, multiply-adds replace seconds so that a seed is reproducible.
        cost = cost_s if self.time_budget.is_limited else self.measurements[genotype].macs
        epochs = self.halving_schedule.epochs[0]
        if error is not None:
            correction = compute_depth_correction(self.space.get_depth(genotype), epochs)
            error /= correction**LOSS_TO_ERROR_EXPONENT
        self.search.tell_error(genotype, error, fidelity=epochs, cost=cost)
