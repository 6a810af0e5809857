"""One command's events in a run, from which a resume finds the work that is left."""

from collections.abc import Iterator
from itertools import pairwise, takewhile
from typing import Any

from edgenas.runs import events
from edgenas.runs.directory import RunDirectory
from edgenas.runs.event_log import EventT
from edgenas.runs.events import FIRST_COMMAND, Event
from edgenas.runs.state import RunState

_TRAINING_END_EVENTS = (
    events.SupernetSearchedEvent,
    events.PilotEvent,
    events.CandidateEvent,
    events.PromotionEvent,
    events.TrainedEvent,
    events.DiscardedEvent,
    events.InfeasibleEvent,
)
_TRAINING_PROGRESS_EVENTS = (events.PlanEvent, events.EpochEvent, events.SupernetEpochEvent)
# A kill loses the work that precedes these, so a resume does not charge its time.
_PROVISIONAL_EVENTS = (*_TRAINING_PROGRESS_EVENTS, events.StoppedEvent, events.RepairedEvent)


class Journal:
    """Appending requires the directory's lock."""

    def __init__(self, directory: RunDirectory, command: int | None = FIRST_COMMAND) -> None:
        """Open the journal of `command`, or with None that of a new command."""
        self.directory = directory
        self.all_events = directory.log.read()
        """Those of every command."""
        self.state = RunState.from_events(self.all_events)
        self.last_command = max((event.command or 0 for event in self.all_events), default=0)
        self.command = self.last_command + 1 if command is None else command
        self.events = [event for event in self.all_events if event.command == self.command]

    def append(self, event: EventT, elapsed_s: float) -> EventT:
        """Write `event` as this command's, and apply it to `state`. Returns it as stored."""
        fields = {"command": self.command, "elapsed_s": round(elapsed_s, 3)}
        event = self.directory.log.append(event.model_copy(update=fields))
        self.all_events.append(event)
        self.events.append(event)
        self.state.apply(event)
        return event

    def find(self, event_type: type[EventT], **fields: Any) -> EventT | None:
        """Return this command's latest event of `event_type` that has these field values."""
        return next(self.find_all(event_type, **fields), None)

    def find_all(self, event_type: type[EventT], **fields: Any) -> Iterator[EventT]:
        """Yield this command's events of `event_type` that have these values, latest first."""
        for event in reversed(self.events):
            if isinstance(event, event_type) and all(
                getattr(event, name) == value for name, value in fields.items()
            ):
                yield event

    def get_current_training_events(self) -> list[Event]:
        """Return the events since the last training ended, latest first."""
        latest_first = reversed(self.events)
        return list(takewhile(lambda e: not isinstance(e, _TRAINING_END_EVENTS), latest_first))

    def count_kills_since_checkpoint(self) -> int:
        """Count the current training's resumes that no `stopped` event precedes."""
        unsaved = takewhile(
            lambda event: not isinstance(event, events.CheckpointEvent),
            self.get_current_training_events(),
        )
        return sum(
            isinstance(later, events.ResumeEvent) and isinstance(earlier, _TRAINING_PROGRESS_EVENTS)
            for later, earlier in pairwise(unsaved)
        )

    def get_seconds_per_image(self, candidate_id: int) -> float | None:
        """Return a candidate's latest training cost, if this command has measured one."""
        for event in reversed(self.events):
            if (
                isinstance(event, events.WeightsEvent | events.PilotEvent)
                and event.id == candidate_id
                and event.seconds_per_image
            ):
                return event.seconds_per_image
        return None

    @property
    def elapsed_s(self) -> float:
        """The command's time at its last event whose work a resume retains."""
        retained = (e for e in reversed(self.events) if not isinstance(e, _PROVISIONAL_EVENTS))
        return next((event.elapsed_s for event in retained), 0.0)

    def list_damaged_candidates(self) -> list[int]:
        """Return the IDs of the candidates whose weights are missing or fail their checksum."""
        return [
            candidate.id
            for candidate in self.state.candidates.values()
            if not self.directory.read_tensors_if_valid(candidate.weights)
        ]
