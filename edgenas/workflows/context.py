"""Decoding a run's images and recording the command's start. The result is a RunContext."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from edgenas.core.clock import Clock
from edgenas.core.errors import EdgenasError
from edgenas.core.progress import ProgressReporter
from edgenas.core.records import ImageSize
from edgenas.data.cache import ImageCache
from edgenas.data.decoding import format_unreadable
from edgenas.data.splits import Dataset
from edgenas.device.guard import MemoryGuard
from edgenas.execution.jobs import Executor
from edgenas.execution.queue import JobQueue
from edgenas.runs.events import Event, ResumeEvent, StartEvent, TrainEvent
from edgenas.runs.journal import Journal
from edgenas.runs.state import RunState
from edgenas.tasks.registry import get_spec_type, load_spec
from edgenas.tasks.spec import TaskSpec
from edgenas.workflows.candidate_training import CandidateTrainer
from edgenas.workflows.dataset_setup import (
    NewDatasetInfo,
    finalize_splits,
    require_same_pixels,
    save_dataset,
)
from edgenas.workflows.job_factory import JobFactory
from edgenas.workflows.recorder import RunRecorder
from edgenas.workflows.settings import Request
from edgenas.workflows.weight_recovery import recover_weights

_MIN_REMAINING_S = 1.0


@dataclass(frozen=True)
class CommandInputs:
    """What a command has before it decodes the images."""

    request: Request
    journal: Journal
    dataset: Dataset
    new_dataset: NewDatasetInfo | None
    """None if the run has started, and so has stored its splits."""
    executor: Executor
    host_guard: MemoryGuard
    clock: Clock
    progress: ProgressReporter
    on_event: Callable[[Event, RunState], None]

    def create_spec(self) -> TaskSpec:
        """Return the run's task or, before its start, one for the provisional splits."""
        if start := self.journal.state.start:
            return load_spec(start)
        targets, options = self.dataset.get_targets(self.dataset.train), self.request.task_fields
        return get_spec_type(self.request.task).from_targets(self.dataset.classes, targets, options)


@dataclass(frozen=True)
class RunContext:
    """The services of a started command. A driver passes each stage those that it uses."""

    start: StartEvent
    recorder: RunRecorder
    trainer: CandidateTrainer


def start_new_run(
    inputs: CommandInputs, input_sizes: Sequence[ImageSize], **start_fields: Any
) -> RunContext:
    """Decode the images, store the final splits, and record the `start` event."""
    request, executor = inputs.request, inputs.executor
    assert inputs.new_dataset is not None
    images = _load_images(inputs, input_sizes)
    dataset, overlap = finalize_splits(
        inputs.dataset, inputs.new_dataset.listing, images, request.settings, inputs.progress
    )
    spec_type = get_spec_type(request.task)
    spec = spec_type.from_targets(dataset.classes, images.train_targets, request.task_fields)
    recorder, trainer = _create_services(inputs, spec, images)
    save_dataset(inputs.journal.directory, dataset, spec, images.checksums)
    if request.cluster:
        start_fields["cluster"] = str(request.cluster)
    start = StartEvent(
        task=spec.model_dump(mode="json"),
        classes=dataset.classes,
        conditions=executor.conditions,
        reference_ms=executor.reference_ms,
        latency_budget_ms=request.settings.latency_budget,
        device=executor.device,
        input_sizes=list(input_sizes),
        train_images=images.train_count,
        val_images=images.val_count,
        unreadable=images.unreadable,
        overlap=overlap,
        **start_fields,
    )
    return RunContext(recorder.record(start), recorder, trainer)


def open_started_run(inputs: CommandInputs) -> RunContext:
    """Verify the images, and record the beginning of a later `train`, or a resume."""
    journal, start = inputs.journal, inputs.journal.state.start
    assert start is not None
    spec, images = load_spec(start), _load_images(inputs, start.input_sizes)
    recorder, trainer = _create_services(inputs, spec, images)
    require_same_pixels(journal.directory, inputs.dataset, spec, images.checksums)
    request = inputs.request.model_dump(mode="json")
    if journal.events:
        # Neither the second start-up nor the recovery is charged to --time.
        inputs.clock.set_elapsed_time(journal.elapsed_s)
        with inputs.clock.pause():
            recorder.record(ResumeEvent(request=request))
            recover_weights(recorder, inputs.executor, spec)
    else:
        recorder.record(TrainEvent(request=request))
    return RunContext(start, recorder, trainer)


def _load_images(inputs: CommandInputs, input_sizes: Sequence[ImageSize]) -> ImageCache:
    progress, clock = inputs.progress, inputs.clock
    progress.start_stage("Reading images")
    resize_mode = get_spec_type(inputs.request.task).resize_mode
    images = ImageCache(
        inputs.dataset, input_sizes, inputs.host_guard, progress.set_progress, resize_mode
    )
    if images.unreadable:
        progress.show_warning(f"Excluded as unreadable: {format_unreadable(images.unreadable)}")
    if not inputs.journal.events and clock.remaining_s < _MIN_REMAINING_S:
        raise EdgenasError(
            f"Starting up and reading the images took {clock.elapsed_s:.0f} s, which leaves "
            "nothing of --time. The images are cached now: try again, or pass a longer --time."
        )
    return images


def _create_services(
    inputs: CommandInputs, spec: TaskSpec, images: ImageCache
) -> tuple[RunRecorder, CandidateTrainer]:
    request, journal, executor = inputs.request, inputs.journal, inputs.executor
    executor.set_images(images)
    recorder = RunRecorder(
        journal, inputs.clock, inputs.progress, executor.get_status, inputs.on_event
    )
    jobs = JobFactory(
        spec=spec,
        settings=request.settings,
        directory=journal.directory,
        max_batch_size=request.profile.training.batch_size,
        train_count=images.train_count,
        val_count=images.val_count,
    )
    return recorder, CandidateTrainer(recorder, jobs, JobQueue(executor))
