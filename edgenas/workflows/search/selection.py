"""Successive halving of the explored candidates, and verifying the winner's latency."""

import math
from functools import partial

from edgenas.algorithms.successive_halving import Rung, rank_candidates
from edgenas.algorithms.winner import select_winner
from edgenas.core.records import Candidate, Genotype
from edgenas.runs.events import (
    BaselineEvent,
    FinalistEvent,
    InfeasibleEvent,
    PromotionEvent,
    RungEvent,
)
from edgenas.workflows.candidate_training import CandidateTrainer
from edgenas.workflows.overheads import VALIDATION_COST_FRACTION
from edgenas.workflows.recorder import RunRecorder
from edgenas.workflows.search.probing import Prober
from edgenas.workflows.search.state import SearchState

_VERIFICATION_RESERVE_S = 1.0
# With less time than this left, candidates are promoted without a careful timing.
_MIN_VERIFICATION_TIME_S = 10
# A quick or predicted latency within this fraction of the limit may be on its other side.
_UNCERTAIN_FRACTION = 0.93
_TIMEOUT_FACTOR = 1.5
_BUILDS_RESERVED_FOR_WINNER = 2
# Applied to predicted latencies when only one build is left.
_LATENCY_SAFETY_FACTOR = 1.25


class Selector:
    def __init__(
        self, recorder: RunRecorder, trainer: CandidateTrainer, prober: Prober, state: SearchState
    ) -> None:
        self._recorder, self._trainer, self._prober, self._state = recorder, trainer, prober, state
        self._candidates, self._time_budget = recorder.state.candidates, state.time_budget

    def run_successive_halving(self, *, fill_time: bool) -> None:
        """Train each rung's candidates further. `fill_time` extends rungs to the time left."""
        recorder, trainer, ids = self._recorder, self._trainer, list(self._candidates)
        rungs = self._state.halving_schedule.list_rungs(len(ids))
        for index in range(len(rungs)):
            plan_rung = partial(self._plan_rung, index, ids, rungs[index:], fill_time)
            rung = recorder.record_once(RungEvent, plan_rung, index=index)
            ids = rung.ids
            for candidate_id, timeout_s in zip(ids, rung.seconds, strict=False):
                find_event = partial(recorder.journal.find, id=candidate_id, rung=index)
                if find_event(PromotionEvent) or find_event(InfeasibleEvent):
                    continue
                recorder.begin_stage(f"Comparing the best {len(ids)}")
                schedule = trainer.jobs.create_schedule(rung.epochs, timeout_s)
                trainer.queue.wait_for_free_trainer()
                trainer.submit_promotion(self._candidates[candidate_id], schedule, index)
            trainer.queue.wait_for_all()

    def select_verified_winner(self) -> Candidate | None:
        """Time the provisional winner carefully, until one wins with its careful latency."""
        while True:
            candidates = list(self._candidates.values())
            winner = select_winner(candidates, self._state.limit_ms, self._estimate_latency_ms)
            if winner is None or self._recorder.journal.find(FinalistEvent, id=winner.id):
                return winner
            self._prober.measure_finalist(winner)

    def compare_with_baseline(self, winner: Candidate) -> BaselineEvent:
        """Return the best baseline within the budget, and both scores before any final training."""
        for baseline in self._rank_baselines(list(self._candidates)):
            if baseline.latency is None:
                self._prober.measure_finalist(baseline)
            if self._estimate_latency_ms(self._candidates[baseline.id]) <= self._state.limit_ms:
                return BaselineEvent(
                    id=baseline.id, score=baseline.score, winner_score=winner.score
                )
        return BaselineEvent(id=None)

    def _rank_baselines(self, ids: list[int]) -> list[Candidate]:
        """Return the baselines among `ids` that are expected to meet the budget, best first."""
        baseline_ids = self._get_candidate_ids(self._state.baseline_families)
        baselines = (self._candidates[index] for index in ids if index in baseline_ids)
        limit_ms = self._state.limit_ms
        return rank_candidates(c for c in baselines if self._estimate_latency_ms(c) <= limit_ms)

    def _get_candidate_ids(self, families: list[list[Genotype]]) -> set[int | None]:
        return {self._state.candidate_ids.get(g) for family in families for g in family}

    def _plan_rung(
        self, index: int, ids: list[int], rungs: list[Rung], fill_time: bool
    ) -> RungEvent:
        """Plan `rungs[0]`, which promotes from `ids`.

        The rung is skipped if fewer than 2 candidates remain, or if the time allows at most half
        of the first rung's epochs, which would add little information.
        """
        rung, jobs = rungs[0], self._trainer.jobs
        # The best baseline is always promoted, since a comparison needs equal training.
        baseline_ids = [baseline.id for baseline in self._rank_baselines(ids)[:1]]
        ids = self._select_best_within_budget(ids, rung.candidate_count, is_last=len(rungs) == 1)
        ids = list(dict.fromkeys(ids + baseline_ids))
        skipped = RungEvent(index=index, ids=ids, epochs=0, seconds=[])
        if len(ids) < 2:
            return skipped
        if not self._time_budget.is_limited:
            no_timeouts: list[float | None] = [None for _ in ids]
            return RungEvent(index=index, ids=ids, epochs=rung.extra_epochs, seconds=no_timeouts)
        costs_s = [self._estimate_seconds_per_image(candidate_id) for candidate_id in ids]
        rung_epochs = [later.candidate_count * later.extra_epochs for later in rungs]
        remaining_s = self._time_budget.search_remaining_s - _VERIFICATION_RESERVE_S
        rung_s = remaining_s * rung_epochs[0] / sum(rung_epochs)
        # On a cluster the trainings run in waves, each as long as its slowest.
        waves_s = sum(sorted(costs_s, reverse=True)[:: self._trainer.queue.executor.trainer_count])
        validation_images = VALIDATION_COST_FRACTION * jobs.val_count
        epochs = (rung_s / waves_s - validation_images) / (jobs.train_count + validation_images / 2)
        if not fill_time:
            epochs = min(rung.extra_epochs, epochs)
        if epochs <= self._state.halving_schedule.epochs[0] / 2:
            return skipped
        timeouts_s: list[float | None] = [
            _TIMEOUT_FACTOR * rung_s * cost_s / waves_s for cost_s in costs_s
        ]
        return RungEvent(index=index, ids=ids, epochs=epochs, seconds=timeouts_s)

    def _estimate_seconds_per_image(self, candidate_id: int) -> float:
        if measured_s := self._recorder.journal.get_seconds_per_image(candidate_id):
            return measured_s
        latency_ms = self._estimate_latency_ms(self._candidates[candidate_id])
        return self._time_budget.estimate_seconds_per_image(latency_ms)

    def _select_best_within_budget(self, ids: list[int], count: int, *, is_last: bool) -> list[int]:
        """Return up to `count` of `ids`. Uncertain latencies are verified, to waste no training."""
        ranked = rank_candidates((self._candidates[i] for i in ids), self._state.get_depth)
        # Inherited weights rank poorly, so they must not eliminate the supernet's own choice.
        seed_ids = self._get_candidate_ids(self._state.seed_families)
        ranked.sort(
            key=lambda candidate: bool(candidate.score.epochs) or candidate.id not in seed_ids
        )
        selected = []
        for candidate in ranked:
            if self._should_verify(candidate, is_last):
                self._prober.measure_finalist(candidate)
            latency_ms = self._estimate_latency_ms(self._candidates[candidate.id])
            if latency_ms <= self._state.limit_ms and math.isfinite(latency_ms):
                selected.append(candidate.id)
            if len(selected) == count:
                break
        return selected

    def _should_verify(self, candidate: Candidate, is_last_rung: bool) -> bool:
        builds, limit_ms = self._time_budget.builds, self._state.limit_ms
        latency_ms = self._estimate_latency_ms(candidate)
        if builds is None:
            has_time = self._time_budget.search_remaining_s > _MIN_VERIFICATION_TIME_S
            return has_time and latency_ms > _UNCERTAIN_FRACTION * limit_ms
        # Below the last rung, a build costs more than the training that it could save.
        has_builds = builds.remaining_finalist_count > _BUILDS_RESERVED_FOR_WINNER
        may_fit = candidate.latency is None and _UNCERTAIN_FRACTION * latency_ms < limit_ms
        return may_fit and is_last_rung and has_builds

    def _estimate_latency_ms(self, candidate: Candidate) -> float:
        """Return the measured or else the predicted latency, or infinity if measuring failed."""
        genotype, builds = self._state.get_genotype(candidate.id), self._time_budget.builds
        if genotype in self._state.unmeasurable:
            return math.inf
        if candidate.latency is not None:
            return candidate.latency.p50
        is_last_build = builds is not None and builds.remaining_finalist_count <= 1
        return self._state.get_latency_ms(genotype) * (
            _LATENCY_SAFETY_FACTOR if is_last_build else 1
        )
