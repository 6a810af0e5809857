"""Saving the current training's checkpoints, and finding them on a resume."""

from typing import Any, TypeVar

from edgenas.core.records import Architecture, Schedule
from edgenas.execution.jobs import ResumableJob
from edgenas.runs.events import CheckpointEvent
from edgenas.runs.journal import Journal
from edgenas.training.checkpoint import Checkpoint, TrainerState

JobT = TypeVar("JobT", bound=ResumableJob[Any])

# One kill may have any cause. Repeated kills suggest the kernel's OOM killer, so each one after
# the first multiplies the memory to plan for by this factor.
_MEMORY_FACTOR_PER_KILL = 0.6


class CheckpointStore:
    """The checkpoints of one training, which its architecture and initial weights identify."""

    def __init__(self, journal: Journal, architecture: Architecture, parent: str | None) -> None:
        self._journal, self._architecture, self._parent = journal, architecture, parent

    def attach_latest_checkpoint(self, job: JobT) -> JobT:
        """Return `job` with its latest valid checkpoint, and that checkpoint's schedule."""
        kill_count = self._journal.count_kills_since_checkpoint()
        memory_fraction = _MEMORY_FACTOR_PER_KILL ** max(kill_count - 1, 0)
        update: dict[str, Any] = {"memory_fraction": memory_fraction}
        for event in self._list_events():
            if tensors := self._journal.directory.read_tensors_if_valid(event.file):
                position = TrainerState(**event.position)
                update["checkpoint"] = Checkpoint(position=position, tensors=tensors)
                if event.schedule:
                    update["schedule"] = event.schedule
                break
        return job.model_copy(update=update)

    def save(self, checkpoint: Checkpoint, schedule: Schedule | None) -> CheckpointEvent:
        """Store the tensors and return the event to record.

        The previous checkpoint is retained, in case a power cut damages this one.
        """
        directory, stem = self._journal.directory, _get_stem(self._journal)
        directory.remove_tensors(stem, keep=[event.file for event in self._list_events()[:1]])
        return CheckpointEvent(
            architecture=self._architecture,
            parent=self._parent,
            position=checkpoint.position.model_dump(),
            file=directory.save_tensors(stem, checkpoint.tensors),
            schedule=schedule,
        )

    def _list_events(self) -> list[CheckpointEvent]:
        """Return this training's checkpoint events, latest first."""
        return [
            event
            for event in self._journal.get_current_training_events()
            if isinstance(event, CheckpointEvent)
            and (event.architecture, event.parent) == (self._architecture, self._parent)
        ]


def remove_checkpoints(journal: Journal) -> None:
    journal.directory.remove_tensors(_get_stem(journal))


def _get_stem(journal: Journal) -> str:
    return f"checkpoint-{journal.command}"
