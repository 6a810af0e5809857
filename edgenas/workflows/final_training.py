"""The final training of a search's winner, of a chosen candidate, or of one given network."""

from collections.abc import Iterator
from contextlib import contextmanager

from edgenas.core.errors import EdgenasError, InfeasibleModelError
from edgenas.core.records import Architecture, Candidate, Measurement, Schedule, Score
from edgenas.device.guard import InsufficientMemoryError
from edgenas.runs.events import DiscardedEvent, TrainedEvent
from edgenas.training.trainer import MIN_TRAINING_S
from edgenas.workflows.candidate_training import CandidateTrainer, TrainingRequest, describe_network
from edgenas.workflows.job_factory import CompletedTraining
from edgenas.workflows.overheads import SHUTDOWN_RESERVE_S, VALIDATION_COST_FRACTION
from edgenas.workflows.recorder import RunRecorder

DEFAULT_FINAL_EPOCHS = 30
# A trial's fraction of the epochs and of the time, and its limit in epochs.
_TRIAL_FRACTION, _MAX_TRIAL_EPOCHS = 0.1, 0.25
# The rest is for the last validation, which may run twice, and for saving the weights.
_FIXED_SCHEDULE_TIME_FRACTION = 0.95


class FinalTraining:
    """Each method trains for `epochs` or until --time ends. With neither, it uses a default."""

    def __init__(self, recorder: RunRecorder, trainer: CandidateTrainer) -> None:
        self._recorder, self._trainer, self._jobs = recorder, trainer, trainer.jobs

    def add_only_candidate(
        self,
        architecture: Architecture,
        measurement: Measurement,
        parent: str | None,
        epochs: float | None,
    ) -> None:
        """Train a new network from the weights file `parent`, and record it as candidate 0.

        A task's fixed schedule runs whole. Otherwise this is a trial that measures the speed.
        """
        if schedule := self._create_fixed_schedule(epochs):
            training = self._train(TrainingRequest(architecture, schedule, parent), 0, epochs)
            self._record(0, training, **describe_network(architecture, measurement))
            return
        trial_epochs = min(_TRIAL_FRACTION * (epochs or 10), _MAX_TRIAL_EPOCHS)
        timeout_s = self._recorder.clock.get_time_slice_s(_TRIAL_FRACTION)
        schedule = self._jobs.create_schedule(trial_epochs, timeout_s)
        trial = self._trainer.train(TrainingRequest(architecture, schedule, parent))
        self._trainer.record_candidate(architecture, measurement, trial)

    def train_only_candidate(self, epochs: float | None) -> None:
        """Make candidate 0 the winner, and train it until it has had `epochs` in total."""
        candidate = self._recorder.state.candidates[0]
        self._recorder.record_winner(candidate)
        if epochs != 0:
            self.train_candidate(candidate, epochs and max(epochs - candidate.score.epochs, 1e-6))

    def train_candidate(self, candidate: Candidate, epochs: float | None) -> None:
        """Train `candidate` further. If its score gets worse, it retains its current weights."""
        recorder, journal = self._recorder, self._recorder.journal
        if journal.find(TrainedEvent) or journal.find(DiscardedEvent):
            return
        recorder.begin_stage(f"Training candidate {candidate.id}")
        teacher = recorder.state.get_teacher(candidate)
        schedule = self._create_fixed_schedule(epochs)
        schedule = schedule or self._create_timed_schedule(candidate, epochs, teacher)
        request = TrainingRequest.from_candidate(candidate, schedule)._replace(teacher=teacher)
        training = self._train(request, candidate.id, epochs)
        score, metric = training.result.score, self._jobs.spec.primary_metric
        if _is_worse(score, candidate.score):
            recorder.progress.show_warning(
                f"This training ended at {metric.format_error(score.error)} validation "
                f"{metric.label}, below the {metric.format_error(candidate.score.error)} from "
                "before it, so the earlier weights are kept."
            )
            recorder.record(DiscardedEvent(id=candidate.id, score=score))
        else:
            self._record(candidate.id, training)

    def _train(
        self, request: TrainingRequest, candidate_id: int, epochs: float | None
    ) -> CompletedTraining:
        recorder = self._recorder
        recorder.begin_stage(f"Training candidate {candidate_id}")
        with self._report_divergence(request.architecture, candidate_id):
            training = self._trainer.train(request._replace(epoch_event_id=candidate_id))
        total_epochs = training.result.score.epochs
        if total_epochs < min(epochs or 1, 1) and recorder.clock.limit_s:
            recorder.progress.show_warning(
                f"There was time to train for only {total_epochs:.2g} epochs. "
                "`edgenas train` continues from these weights."
            )
        return training

    def _record(self, candidate_id: int, training: CompletedTraining, **fields: object) -> None:
        fields |= training.result.details
        self._recorder.record_training(TrainedEvent, candidate_id, training, final=True, **fields)

    def _create_fixed_schedule(self, epochs: float | None) -> Schedule | None:
        jobs = self._jobs
        fixed = jobs.spec.get_fixed_schedule(
            jobs.train_count, jobs.settings.batch_size, jobs.max_batch_size
        )
        if fixed is None:
            return None
        timeout_s = self._recorder.clock.get_time_slice_s(_FIXED_SCHEDULE_TIME_FRACTION)
        timeout_s = timeout_s and timeout_s - SHUTDOWN_RESERVE_S
        return jobs.create_schedule(epochs or fixed.epochs, timeout_s, batch_size=fixed.batch_size)

    def _create_timed_schedule(
        self, candidate: Candidate, epochs: float | None, teacher: Candidate | None
    ) -> Schedule:
        """Without `epochs`, return a schedule that fills the remaining time, if that is limited."""
        jobs, journal, clock = self._jobs, self._recorder.journal, self._recorder.clock
        if clock.limit_s is None:
            return jobs.create_schedule(epochs or DEFAULT_FINAL_EPOCHS, None, test_transforms=True)
        image_s = journal.get_seconds_per_image(candidate.id) or self._run_pilot(candidate)
        last_validation_s = VALIDATION_COST_FRACTION * image_s * jobs.val_count
        timeout_s = clock.remaining_s - SHUTDOWN_RESERVE_S - last_validation_s
        if teacher:  # it runs once on each training image
            teacher_image_s = journal.get_seconds_per_image(teacher.id) or 0
            timeout_s -= VALIDATION_COST_FRACTION * teacher_image_s * jobs.train_count
        estimated_epochs = max(timeout_s, MIN_TRAINING_S) / image_s / jobs.train_count
        return jobs.create_schedule(
            epochs or estimated_epochs, timeout_s, fill_time=epochs is None, test_transforms=True
        )

    def _run_pilot(self, candidate: Candidate) -> float:
        """Return the seconds that training `candidate` takes for each image."""
        with self._report_divergence(candidate.architecture, candidate.id):
            pilot = self._trainer.run_pilot(candidate.architecture, id=candidate.id)
        assert pilot.seconds_per_image is not None, "a pilot takes at least one step"
        return pilot.seconds_per_image

    @contextmanager
    def _report_divergence(self, architecture: Architecture, candidate_id: int) -> Iterator[None]:
        try:
            yield
        except InsufficientMemoryError:
            raise
        except InfeasibleModelError as error:
            self._recorder.record_infeasible(architecture, error, "full training", id=candidate_id)
            raise EdgenasError(
                f"The loss diverged while training candidate {candidate_id}; any earlier weights "
                'are kept. Train it with a larger --batch-size, or a profile with amp = "off".'
            ) from error


def _is_worse(score: Score, previous: Score) -> bool:
    """`previous` was the best of many and may be lucky, so a much longer training has a margin."""
    is_much_longer = score.epochs > 2 * previous.epochs
    return score.error > previous.error + (2 * previous.standard_error if is_much_longer else 0)
