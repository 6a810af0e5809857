"""Training networks in a run: each job's checkpoints, callbacks and resulting events."""

from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, Literal, NamedTuple

from edgenas.core.errors import InfeasibleModelError
from edgenas.core.records import Architecture, Candidate, EpochReport, Measurement, Schedule
from edgenas.execution.jobs import TrainJob, TrainJobResult
from edgenas.execution.queue import JobQueue
from edgenas.runs.events import CandidateEvent, EpochEvent, PilotEvent, PlanEvent, PromotionEvent
from edgenas.spaces.registry import parse_architecture
from edgenas.training.checkpoint import Checkpoint
from edgenas.training.trainer import TrainingCallbacks
from edgenas.workflows.checkpoints import CheckpointStore
from edgenas.workflows.job_factory import CompletedTraining, JobFactory, TrainingOrigin
from edgenas.workflows.recorder import RunRecorder

_PILOT_TIME_FRACTION = 0.025


class TrainingRequest(NamedTuple):
    architecture: Architecture
    schedule: Schedule
    parent: str | None = None
    """The file of the initial weights."""
    previous_epochs: float = 0.0
    teacher: Candidate | None = None
    epoch_event_id: int | None = None
    """If set, each validation is recorded as an `epoch` event of this candidate."""

    @classmethod
    def from_candidate(cls, candidate: Candidate, schedule: Schedule) -> "TrainingRequest":
        """Return a request that continues from the weights of `candidate`."""
        return cls(candidate.architecture, schedule, candidate.weights, candidate.score.epochs)


class CandidateTrainer:
    """The methods that wait for a training raise InfeasibleModelError if it fails."""

    def __init__(self, recorder: RunRecorder, jobs: JobFactory, queue: JobQueue) -> None:
        self.jobs, self.queue = jobs, queue
        self._recorder = recorder

    def train(self, request: TrainingRequest) -> CompletedTraining:
        job, callbacks, origin = self._prepare_job(request)
        return CompletedTraining(self.queue.executor.run(job, callbacks), origin)

    def submit(
        self,
        request: TrainingRequest,
        on_success: Callable[[CompletedTraining], object],
        on_infeasible: Callable[[InfeasibleModelError], object],
    ) -> None:
        """Start a training. One callback is called when the queue processes its result."""
        job, callbacks, origin = self._prepare_job(request)

        def on_done(future: "Future[TrainJobResult]") -> None:
            try:
                result = future.result()
            except InfeasibleModelError as error:
                on_infeasible(error)
            else:
                on_success(CompletedTraining(result, origin))

        self.queue.submit(job, on_done, callbacks)

    def run_pilot(self, architecture: Architecture, **event_fields: Any) -> PilotEvent:
        """Time a few training steps, and discard their weights."""
        timeout_s = _PILOT_TIME_FRACTION * self._recorder.clock.remaining_s
        request = TrainingRequest(architecture, self.jobs.create_pilot_schedule(timeout_s))
        seconds_per_image = self.train(request).result.seconds_per_image
        return self._recorder.record(
            PilotEvent(seconds_per_image=seconds_per_image, **event_fields)
        )

    def record_candidate(
        self,
        architecture: Architecture,
        measurement: Measurement,
        training: CompletedTraining,
        **event_fields: Any,
    ) -> CandidateEvent:
        """Record a network's first training, under the next candidate ID."""
        fields = describe_network(architecture, measurement) | event_fields
        candidate_id = len(self._recorder.state.candidates)
        return self._recorder.record_training(CandidateEvent, candidate_id, training, **fields)

    def submit_promotion(
        self, candidate: Candidate, schedule: Schedule, rung: int | Literal["teacher"]
    ) -> None:
        """Start to train `candidate` further. If that fails, it retains its current weights."""
        recorder = self._recorder
        self.submit(
            TrainingRequest.from_candidate(candidate, schedule),
            lambda done: recorder.record_training(PromotionEvent, candidate.id, done, rung=rung),
            lambda error: recorder.record_infeasible(
                candidate.architecture, error, "promotion", id=candidate.id, rung=rung
            ),
        )

    def create_callbacks(
        self,
        summary: str,
        checkpoints: CheckpointStore,
        on_epoch: Callable[[Any], None],
        schedule: Schedule | None = None,
    ) -> TrainingCallbacks:
        """Return callbacks that record a training's progress, plans and checkpoints.

        There is one progress bar and one set of checkpoints, so concurrent trainings have neither.
        """
        recorder = self._recorder

        def on_step(fraction: float) -> None:
            if self.queue.training_count <= 1:
                recorder.progress.set_progress(fraction)

        def on_checkpoint(checkpoint: Checkpoint) -> None:
            if self.queue.training_count <= 1:
                recorder.record(checkpoints.save(checkpoint, schedule))

        return TrainingCallbacks(
            on_step=on_step,
            on_epoch=on_epoch,
            on_plan=lambda plan: recorder.record(PlanEvent(summary=summary, **plan.model_dump())),
            on_checkpoint=on_checkpoint,
        )

    def _prepare_job(
        self, request: TrainingRequest
    ) -> tuple[TrainJob, TrainingCallbacks, TrainingOrigin]:
        architecture, schedule, parent, previous_epochs, teacher, epoch_event_id = request
        journal = self._recorder.journal

        def on_epoch(report: EpochReport) -> None:
            if epoch_event_id is None:
                return
            # After a stop or a lost worker, the epochs since the last checkpoint are repeated.
            latest = journal.find(EpochEvent, id=epoch_event_id)
            if latest is None or report.epoch > latest.epoch:
                self._recorder.record(EpochEvent(id=epoch_event_id, **report.model_dump()))

        checkpoints = CheckpointStore(journal, architecture, parent)
        job = checkpoints.attach_latest_checkpoint(
            self.jobs.create_train_job(architecture, schedule, parent, previous_epochs, teacher)
        )
        summary = parse_architecture(architecture).format_summary()
        callbacks = self.create_callbacks(summary, checkpoints, on_epoch, job.schedule)
        origin = TrainingOrigin(job.schedule, parent, teacher.weights if teacher else None)
        return job, callbacks, origin


def describe_network(architecture: Architecture, measurement: Measurement) -> dict[str, Any]:
    """Return the event fields that introduce a new candidate."""
    summary = parse_architecture(architecture).format_summary()
    return {"architecture": architecture, "summary": summary, **measurement.model_dump()}
