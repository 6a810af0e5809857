"""Repeating the trainings whose weights files are missing or damaged."""

from edgenas.execution.jobs import Executor, Teacher, TrainJob, TrainJobResult
from edgenas.runs.events import RepairedEvent, WeightsEvent
from edgenas.tasks.spec import TaskSpec
from edgenas.training.trainer import TrainingCallbacks
from edgenas.workflows.job_factory import (
    CompletedTraining,
    TrainingOrigin,
    create_initial_weights,
    get_weights_source,
)
from edgenas.workflows.recorder import RunRecorder


def recover_weights(recorder: RunRecorder, executor: Executor, spec: TaskSpec) -> None:
    """Retrain each candidate with damaged weights, and any damaged ancestors that it needs."""
    journal, candidates = recorder.journal, recorder.state.candidates
    directory = journal.directory
    events_by_file = {e.weights: e for e in journal.all_events if isinstance(e, WeightsEvent)}

    def load_weights(file_name: str) -> bytes | None:
        source = get_weights_source(file_name)
        if source == "backbone":  # no training of this run can reproduce it
            return directory.read_tensors(file_name)
        tensors = directory.read_tensors_if_valid(file_name)
        if tensors or source == "supernet":  # without a supernet's, the network starts afresh
            return tensors
        return repeat_training(events_by_file[file_name]).weights

    def repeat_training(event: WeightsEvent) -> TrainJobResult:
        teacher = initial_weights = None
        if event.teacher and (tensors := load_weights(event.teacher)):
            architecture = candidates[events_by_file[event.teacher].id].architecture
            teacher = Teacher(architecture=architecture, weights=tensors)
        if event.parent and (tensors := load_weights(event.parent)):
            initial_weights = create_initial_weights(event.parent, tensors)
        parent_event = events_by_file.get(event.parent or "")
        job = TrainJob(
            task=spec,
            architecture=candidates[event.id].architecture,
            schedule=event.schedule,
            initial_weights=initial_weights,
            teacher=teacher,
            previous_epochs=parent_event.score.epochs if parent_event else 0.0,
        )
        return executor.run(job, TrainingCallbacks(on_step=recorder.progress.set_progress))

    for candidate_id in journal.list_damaged_candidates():
        recorder.progress.show_warning(
            f"Candidate {candidate_id}'s weights are damaged; training them again."
        )
        event = events_by_file[candidates[candidate_id].weights]
        result = repeat_training(event)
        origin = TrainingOrigin(event.schedule, event.parent, event.teacher)
        training = CompletedTraining(result, origin)
        recorder.record_training(RepairedEvent, candidate_id, training, **result.details)
