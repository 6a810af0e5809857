"""Measuring proposals' latencies. With a build budget, most are predicted and only counted."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal

from edgenas.algorithms.cultural.search import Proposal
from edgenas.core.errors import InfeasibleModelError
from edgenas.core.records import Candidate, Genotype, Measurement
from edgenas.execution.jobs import MeasureJob
from edgenas.execution.queue import JobQueue
from edgenas.runs.events import Event, FailedStep, FinalistEvent, ProbeEvent
from edgenas.workflows.job_factory import JobFactory
from edgenas.workflows.recorder import RunRecorder
from edgenas.workflows.search.state import SearchState

# A quick timing above this fraction of the limit is repeated carefully.
_NEAR_LIMIT_FRACTION = 0.8
_MAX_INITIAL_BUILDS = 10
_PROPOSALS_PER_BUILD = 6


class Prober:
    def __init__(
        self, recorder: RunRecorder, jobs: JobFactory, queue: JobQueue, state: SearchState
    ) -> None:
        self._recorder, self._jobs, self._queue, self._state = recorder, jobs, queue, state
        self._search, self._builds = state.search, state.time_budget.builds

    def probe(self, proposal: Proposal | None) -> bool:
        """Time or count `proposal`. Returns False if it is None, as when the space is exhausted."""
        if proposal is None:
            return False
        domain = self._search.beliefs.domain
        can_predict = self._builds is not None and domain.can_predict and domain.measured_ms
        self._run_probe(proposal, timed=not can_predict)
        return True

    def verify_within_budget(self, genotype: Genotype) -> bool:
        """Return whether `genotype` meets the limit, timing it carefully if it is near."""
        state = self._state
        is_near = state.get_latency_ms(genotype) > _NEAR_LIMIT_FRACTION * state.limit_ms
        if is_near and genotype not in state.verified:
            self._run_probe(Proposal(genotype, "prior"), timed=True, careful=self._builds is None)
        if genotype in state.unmeasurable:
            return False
        return state.get_latency_ms(genotype) <= state.limit_ms

    def measure_finalist(self, candidate: Candidate) -> None:
        """Time `candidate` carefully, unless that has been done or has failed."""
        recorder, genotype = self._recorder, self._state.get_genotype(candidate.id)
        is_measured = recorder.journal.find(FinalistEvent, id=candidate.id)
        if is_measured or genotype in self._state.unmeasurable:
            return
        predicted_ms = None if candidate.latency else self._state.get_latency_ms(genotype)
        job = self._jobs.create_measure_job(candidate.architecture, careful=True)
        fields = {"id": candidate.id, "genotype": genotype, "predicted_ms": predicted_ms}
        start_s = recorder.clock.elapsed_s
        self._record_result(
            job, partial(self._queue.executor.run, job), start_s, "finalist", fields
        )

    def run_initial_builds(self) -> None:
        """With a build budget, fit the latency model to the region that the search will enter."""
        builds = self._builds
        while builds and builds.build_count < _MAX_INITIAL_BUILDS and builds.can_build_probe(0):
            for _ in range(_PROPOSALS_PER_BUILD):
                self.probe(self._search.ask_probe())
            if not self.submit_informative_build(0):
                return
            self._queue.wait_for_all()

    def submit_informative_build(self, exploration_progress: float) -> bool:
        """Start the build that most improves the latency model. Returns False if none is due.

        On a cluster, trainings continue during the build.
        """
        builds = self._builds
        if builds is None or self._queue.measurement_count:
            return False
        if not builds.can_build_probe(exploration_progress):
            return False
        if (proposal := self._search.ask_measurement()) is None:
            return False
        job = self._jobs.create_measure_job(self._state.space.get_architecture(proposal.genotype))
        start_s = self._recorder.clock.elapsed_s
        self._queue.submit(
            job, lambda future: self._record_probe(proposal, job, future.result, start_s)
        )
        return True

    def _run_probe(self, proposal: Proposal, *, timed: bool, careful: bool = False) -> None:
        architecture = self._state.space.get_architecture(proposal.genotype)
        job = self._jobs.create_measure_job(architecture, timed=timed, careful=careful)
        start_s = self._recorder.clock.elapsed_s
        self._record_probe(proposal, job, partial(self._queue.executor.run, job), start_s)

    def _record_probe(
        self,
        proposal: Proposal,
        job: MeasureJob,
        get_result: Callable[[], Measurement],
        start_s: float,
    ) -> None:
        fields: dict[str, Any] = {**proposal._asdict(), "memo": self._search.get_state()}
        if job.careful:
            fields["careful"] = True
        if proposal.genotype in self._state.candidate_ids:
            fields["id"] = self._state.candidate_ids[proposal.genotype]
        self._record_result(job, get_result, start_s, "probe" if job.timed else "estimate", fields)

    def _record_result(
        self,
        job: MeasureJob,
        get_result: Callable[[], Measurement],
        start_s: float,
        kind: Literal["probe", "estimate", "finalist"],
        fields: dict[str, Any],
    ) -> None:
        """Record the job's event, or its failure, and apply that to the search's state."""
        recorder = self._recorder
        event: Event
        try:
            fields = fields | get_result().model_dump()
        except InfeasibleModelError as error:
            during: FailedStep = "finalist" if kind == "finalist" else "probe"
            cost_s = recorder.clock.elapsed_s - start_s
            event = recorder.record_infeasible(
                job.architecture, error, during, cost_s=cost_s, **fields
            )
        else:
            fields["cost_s"] = recorder.clock.elapsed_s - start_s
            event = (
                FinalistEvent(**fields) if kind == "finalist" else ProbeEvent(event=kind, **fields)
            )
            event = recorder.record(event)
        self._state.apply_event(event)
