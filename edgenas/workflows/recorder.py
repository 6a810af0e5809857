"""The only writer of a command's events and weights."""

from collections.abc import Callable
from typing import Any, TypeVar

from edgenas.core.clock import Clock
from edgenas.core.errors import InfeasibleModelError
from edgenas.core.files import write_json
from edgenas.core.progress import ProgressReporter
from edgenas.core.records import Architecture, Candidate
from edgenas.execution.jobs import WorkerStatus
from edgenas.runner.atomic_write import write_atomically
from edgenas.runs.directory import GENOTYPE_NAME
from edgenas.runs.event_log import EventT
from edgenas.runs.events import (
    Event,
    FailedStep,
    FinishedEvent,
    InfeasibleEvent,
    StageEvent,
    WeightsEvent,
    WinnerEvent,
)
from edgenas.runs.journal import Journal
from edgenas.runs.state import RunState
from edgenas.spaces.registry import format_genotype_text, parse_architecture
from edgenas.workflows.checkpoints import remove_checkpoints
from edgenas.workflows.job_factory import CompletedTraining

WeightsEventT = TypeVar("WeightsEventT", bound=WeightsEvent)

_OVERRUN_WARNING_FACTOR = 1.1


class RunRecorder:
    """Stamps events with the time and the worker's status, stores them, and reports them."""

    def __init__(
        self,
        journal: Journal,
        clock: Clock,
        progress: ProgressReporter,
        get_status: Callable[[], WorkerStatus],
        on_event: Callable[[Event, RunState], None],
    ) -> None:
        self.journal, self.clock, self.progress = journal, clock, progress
        self.state = journal.state
        self._get_status, self._on_event = get_status, on_event

    def record(self, event: EventT) -> EventT:
        """Append `event` to the run. Returns it as stored."""
        status = {name: value for name, value in self._get_status()._asdict().items() if value}
        event = self.journal.append(event.model_copy(update=status), self.clock.elapsed_s)
        self._on_event(event, self.state)
        return event

    def record_once(
        self, event_type: type[EventT], create_event: Callable[[], EventT], **key: Any
    ) -> EventT:
        """Return this command's event with the fields in `key`, recording it first if it is new.

        A resumed command thereby repeats a decision without making it again.
        """
        return self.journal.find(event_type, **key) or self.record(create_event())

    def begin_stage(self, name: str) -> None:
        self.record_once(StageEvent, lambda: StageEvent(name=name), name=name)
        self.progress.start_stage(name)

    def record_training(
        self,
        event_type: type[WeightsEventT],
        candidate_id: int,
        training: CompletedTraining,
        **fields: Any,
    ) -> WeightsEventT:
        """Store the weights of `training`, and then an `event_type` with its own `fields`."""
        result, origin = training
        if origin.teacher:
            fields["teacher"] = origin.teacher
        event = event_type(
            id=candidate_id,
            score=result.score,
            weights=self.journal.directory.save_tensors(str(candidate_id), result.weights),
            cost_s=round(result.cost_s, 3),
            seconds_per_image=result.seconds_per_image,
            schedule=origin.schedule,
            parent=origin.parent,
            **fields,
        )
        return self.record(event)

    def record_infeasible(
        self,
        architecture: Architecture,
        error: InfeasibleModelError,
        during: FailedStep,
        **fields: Any,
    ) -> InfeasibleEvent:
        summary = parse_architecture(architecture).format_summary()
        event = InfeasibleEvent(
            summary=summary, during=during, cause=error.cause, reason=str(error), **fields
        )
        return self.record(event)

    def record_winner(self, candidate: Candidate) -> None:
        """Write the winner's genotype files, and then its event."""
        genotype_path = self.journal.directory.path / GENOTYPE_NAME
        write_json(genotype_path, candidate.architecture)
        if text := format_genotype_text(candidate.architecture):
            write_atomically(genotype_path.with_suffix(".txt"), f"{text}\n".encode())
        self.record_once(WinnerEvent, lambda: WinnerEvent(id=candidate.id))

    def finish(self) -> None:
        """Remove the command's checkpoints and record its end."""
        remove_checkpoints(self.journal)
        self.record_once(FinishedEvent, FinishedEvent)
        limit_s, elapsed_s = self.clock.limit_s, self.clock.elapsed_s
        if limit_s and elapsed_s > _OVERRUN_WARNING_FACTOR * limit_s:
            self.progress.show_warning(
                f"This took {elapsed_s:.0f} s, because the minimum work on networks of this size "
                f"does not fit in the {limit_s:.0f} s of --time."
            )
