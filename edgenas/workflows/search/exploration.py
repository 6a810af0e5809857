"""CA-NAS's ask-and-tell loop on real networks: probe latencies, then train each candidate once."""

import itertools
import math
from typing import Any

import numpy as np

from edgenas.algorithms.cultural.search import Proposal
from edgenas.algorithms.successive_halving import HalvingSchedule, compute_first_rung_epochs
from edgenas.core.errors import EdgenasError, InfeasibleModelError
from edgenas.core.records import Genotype
from edgenas.runs.events import (
    BeliefsEvent,
    Event,
    ExploredEvent,
    HalvingScheduleEvent,
    InfeasibleEvent,
)
from edgenas.workflows.candidate_training import CandidateTrainer, TrainingRequest
from edgenas.workflows.job_factory import CompletedTraining
from edgenas.workflows.recorder import RunRecorder
from edgenas.workflows.search.probing import Prober
from edgenas.workflows.search.state import SearchState
from edgenas.workflows.settings import SearchSettings

DEFAULT_EVALUATIONS = 24
_MAX_EVALUATIONS = 100_000
_INITIAL_SAMPLE_COUNT = 5
_MIN_PROBES, _DEFAULT_PROBES, _MAX_PROBES = 2, 4, 6  # before each training
_PROBING_TIME_FRACTION = 0.1
_MAX_PROBES_WITHOUT_CANDIDATE = 60
_MAX_CONSECUTIVE_FAILURES = 10
# A first training's schedule is compressed if it takes this many times its planned duration.
_TIMEOUT_FACTOR = 3
# Warn if the time allows only networks below this fraction of the latency limit.
_WARNING_THRESHOLD = 0.8


class Explorer:
    """Decides each step from the SearchState alone, so it can resume at any event."""

    def __init__(
        self,
        recorder: RunRecorder,
        trainer: CandidateTrainer,
        prober: Prober,
        state: SearchState,
        settings: SearchSettings,
        supernet_file: str | None = None,
    ) -> None:
        """With a `supernet_file`, the first rung scores inherited weights and trains nothing."""
        self._recorder, self._trainer, self._prober = recorder, trainer, prober
        self._state, self._settings, self._supernet_file = state, settings, supernet_file
        self._search, self._time_budget, self._queue = (
            state.search,
            state.time_budget,
            trainer.queue,
        )
        self._pending_genotypes: set[Genotype] = set()
        self._consecutive_failures = self._deferred_probe_count = 0

    def explore(self) -> None:
        """Give candidates their first training, until the time or the evaluations are spent."""
        recorder = self._recorder
        if recorder.journal.find(ExploredEvent):
            return
        recorder.begin_stage("Searching")
        if not self._state.halving_schedule.epochs:
            self._run_initial_probes()
            self._prober.run_initial_builds()
            event = HalvingScheduleEvent(epochs=self._plan_halving_schedule().epochs)
            self._state.apply_event(recorder.record(event))
        self._run_evaluations()
        if not recorder.state.candidates:
            raise self._create_infeasible_error()
        self._show_warnings()
        recorder.record(ExploredEvent())

    def evaluate_fastest(self) -> None:
        """Train the fastest measured genotype, for when no candidate meets the budget."""
        fastest = min(self._search.beliefs.domain.measured_ms, key=self._state.get_latency_ms)
        if fastest not in self._state.evaluated:
            self._submit_evaluation(Proposal(fastest, "prior"))
            self._queue.wait_for_all()

    def _run_initial_probes(self) -> None:
        """Measure the space's range of latencies and, with a time limit, the cost of training."""
        state, rng = self._state, np.random.default_rng([self._settings.seed, 1])
        samples = [state.space.sample_genotype(rng) for _ in range(_INITIAL_SAMPLE_COUNT)]
        smallest = state.space.list_smallest_genotypes()[: 1 if self._time_budget.builds else None]
        genotypes = dict.fromkeys(smallest + samples)
        for genotype in genotypes:
            if genotype not in state.probed:
                self._prober.probe(Proposal(genotype, "prior"))
        if not self._time_budget.is_limited:
            return
        # The first pilot is a small network, since one that fills a large budget may take minutes.
        samples_ms = sorted(state.get_latency_ms(g) for g in samples if g in state.measurements)
        while state.pilot_count < 1:
            self._run_pilot_near(min(state.limit_ms, max(samples_ms[:2], default=1e-9)))
        for _ in range(len(genotypes) + _INITIAL_SAMPLE_COUNT - len(state.probed)):
            self._prober.probe(self._search.ask_probe())
        while state.pilot_count < 2:
            self._run_pilot_near(self._estimate_typical_latency_ms())

    def _run_pilot_near(self, latency_ms: float) -> None:
        state = self._state
        genotypes = [
            genotype for genotype in state.measurements if genotype not in state.infeasible
        ]
        if not genotypes:
            raise self._create_infeasible_error()
        latency_ms = min(latency_ms, state.memory_bound_latency_ms)
        genotype = min(genotypes, key=lambda g: abs(np.log(state.get_latency_ms(g) / latency_ms)))
        architecture = state.space.get_architecture(genotype)
        event: Event
        try:
            event = self._trainer.run_pilot(architecture, genotype=genotype)
        except InfeasibleModelError as error:
            event = self._recorder.record_infeasible(
                architecture, error, "pilot", genotype=genotype
            )
        state.apply_event(event)

    def _create_infeasible_error(self) -> EdgenasError:
        event = self._recorder.journal.find(InfeasibleEvent)
        reason = f" The last attempt: {event.reason}" if event else ""
        return EdgenasError(f"No network could be trained.{reason}")

    def _estimate_typical_latency_ms(self) -> float:
        """With a budget, candidates cluster near the maximum latency; otherwise they span it."""
        return self._search.max_latency_ms * (0.9 if self._state.limit_ms < math.inf else 0.5)

    def _plan_halving_schedule(self) -> HalvingSchedule:
        settings, train_count = self._settings, self._trainer.jobs.train_count
        if settings.epochs:
            schedule = HalvingSchedule.from_last_rung(settings.epochs, train_count)
        else:
            images = self._time_budget.compute_affordable_images(
                self._estimate_typical_latency_ms(),
                settings.evaluations,
                self._queue.executor.trainer_count,
            )
            schedule = HalvingSchedule.from_first_rung(
                compute_first_rung_epochs(train_count, images)
            )
        return schedule.skip_first_training() if self._supernet_file else schedule

    def _run_evaluations(self) -> None:
        state, time_budget = self._state, self._time_budget
        default_count = _MAX_EVALUATIONS if time_budget.is_limited else DEFAULT_EVALUATIONS
        max_count = self._settings.evaluations or default_count
        # A failed training does not count as an evaluation, so failures need a limit of their own.
        while self._consecutive_failures < _MAX_CONSECUTIVE_FAILURES:
            self._queue.wait_for_free_trainer()
            if completed_count := len(self._recorder.state.candidates):
                self._record_beliefs(completed_count)
            has_promotions = len(state.halving_schedule.epochs) > 1
            remaining_s = time_budget.get_exploration_remaining_s(has_promotions=has_promotions)
            started_count, proposal = completed_count + len(self._pending_genotypes), None
            is_out_of_time = started_count > 0 and remaining_s < state.last_training_s / 2
            if started_count < max_count and not is_out_of_time:
                if completed_count:
                    self._prober.submit_informative_build(time_budget.exploration_progress)
                proposal = self._get_next_proposal()
            if proposal is not None:
                self._submit_evaluation(proposal)
            elif not self._queue.wait_for_any():
                return
        self._queue.wait_for_all()

    def _record_beliefs(self, candidate_count: int) -> None:
        self._recorder.record_once(
            BeliefsEvent,
            lambda: BeliefsEvent(candidates=candidate_count, **self._search.summarize_beliefs()),
            candidates=candidate_count,
        )

    def _show_warnings(self) -> None:
        progress, count = self._recorder.progress, len(self._recorder.state.candidates)
        if count < (requested_count := self._settings.evaluations or 0):
            progress.show_warning(
                f"Only {count} of the {requested_count} evaluations fit in the time and budgets."
            )
        max_latency_ms, limit_ms = self._search.max_latency_ms, self._state.limit_ms
        if max_latency_ms == self._state.memory_bound_latency_ms < limit_ms:
            progress.show_warning(
                "Larger networks did not fit in memory, so the search stayed below "
                f"{max_latency_ms:.3g} ms. A larger --memory-budget would allow more."
            )
        elif max_latency_ms < _WARNING_THRESHOLD * limit_ms < math.inf:
            progress.show_warning(
                f"There is time to train networks of up to {max_latency_ms:.3g} ms well, "
                "so the search stayed below that. A longer --time would use more of the budget."
            )

    def _get_next_proposal(self) -> Proposal | None:
        if genotype := self._get_next_seed_genotype():
            return Proposal(genotype, "prior")
        probe_count = self._plan_probe_count() + self._deferred_probe_count
        # While the target is training, its probes are deferred so that other trainers do not wait.
        is_target_busy = not (self._time_budget.builds or self._queue.executor.can_measure_now)
        if is_target_busy and (proposal := self._search.ask_evaluation()):
            self._deferred_probe_count = min(probe_count, _MAX_PROBES_WITHOUT_CANDIDATE // 2)
            return proposal
        self._deferred_probe_count = 0
        while (done_count := self._state.probes_since_training) < _MAX_PROBES_WITHOUT_CANDIDATE:
            if done_count >= probe_count and (proposal := self._search.ask_evaluation()):
                return proposal
            if done_count and self._time_budget.search_remaining_s < 0:
                break
            if not self._prober.probe(self._search.ask_probe()):
                break
        is_first = not (self._recorder.state.candidates or self._pending_genotypes)
        return self._search.ask_evaluation(force=is_first)

    def _get_next_seed_genotype(self) -> Genotype | None:
        """Alternate baselines with the space's seeds, so that a short search tries both."""
        state = self._state
        families = itertools.zip_longest(state.baseline_families, state.seed_families)
        started = state.evaluated | self._pending_genotypes
        for family in itertools.chain.from_iterable(families):
            is_untried = family and started.isdisjoint(family)
            if is_untried and (genotype := self._find_largest_allowed(family)):
                return genotype
        return None

    def _find_largest_allowed(self, family: list[Genotype]) -> Genotype | None:
        """Return the last genotype of `family`, which is in order of latency, within the limit."""
        state, allowed = self._state, list[Genotype]()
        for genotype in family:
            if genotype not in state.probed:
                self._prober.probe(Proposal(genotype, "prior"))
            # The first candidate is exempt from the time limit, so that the search has one.
            is_first = not (allowed or state.evaluated or self._pending_genotypes)
            max_ms = state.limit_ms if is_first else self._search.max_latency_ms
            if genotype in state.unmeasurable or state.get_latency_ms(genotype) > max_ms:
                break
            allowed.append(genotype)
        # A baseline that later proved too slow would leave the run without one.
        if family in state.baseline_families:
            while allowed and not self._prober.verify_within_budget(allowed[-1]):
                allowed.pop()
        return allowed[-1] if allowed else None

    def _plan_probe_count(self) -> int:
        state = self._state
        if not (self._time_budget.is_limited and state.last_training_s):
            return _DEFAULT_PROBES
        probe_s = state.total_probing_s / len(state.measurements)
        affordable_count = _PROBING_TIME_FRACTION * state.last_training_s / probe_s
        return int(np.clip(affordable_count, _MIN_PROBES, _MAX_PROBES))

    def _compute_timeout_s(self, epochs: float) -> float | None:
        if not self._time_budget.is_limited:
            return None
        # On a cluster, a slow worker must not shorten a training, or its score would be unfair.
        if self._queue.executor.trainer_count > 1:
            return self._time_budget.search_remaining_s
        image_s = self._time_budget.estimate_seconds_per_image(self._search.max_latency_ms)
        planned_s = image_s * epochs * self._trainer.jobs.train_count
        return min(_TIMEOUT_FACTOR * planned_s, self._time_budget.search_remaining_s)

    def _submit_evaluation(self, proposal: Proposal) -> None:
        recorder, state, genotype = self._recorder, self._state, proposal.genotype
        architecture, epochs = (
            state.space.get_architecture(genotype),
            state.halving_schedule.epochs[0],
        )
        schedule = self._trainer.jobs.create_schedule(epochs, self._compute_timeout_s(epochs))
        start_s = recorder.clock.elapsed_s

        def complete() -> dict[str, Any]:
            self._pending_genotypes.remove(genotype)
            return {
                "genotype": genotype,
                "source": proposal.source,
                "memo": self._search.get_state(),
            }

        def on_success(training: CompletedTraining) -> None:
            self._consecutive_failures = 0
            measurement = state.measurements[genotype]
            state.apply_event(
                self._trainer.record_candidate(architecture, measurement, training, **complete())
            )

        def on_infeasible(error: InfeasibleModelError) -> None:
            self._consecutive_failures += 1
            fields = complete() | {"cost_s": recorder.clock.elapsed_s - start_s}
            state.apply_event(
                recorder.record_infeasible(architecture, error, "candidate", **fields)
            )

        self._pending_genotypes.add(genotype)
        state.mark_training_submitted()
        request = TrainingRequest(architecture, schedule, self._supernet_file)
        self._trainer.submit(request, on_success, on_infeasible)
