"""The state that a run's events reduce to. Every view of a run is drawn from it."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from edgenas.core.errors import EdgenasError
from edgenas.core.records import Candidate, JsonObject, MeasurementConditions, MemoryUsage
from edgenas.runs.events import (
    FIRST_COMMAND,
    BaselineEvent,
    DerivedEvent,
    Event,
    FinalistEvent,
    FinishedEvent,
    InfeasibleEvent,
    PlanEvent,
    ProbeEvent,
    RepairedEvent,
    StartEvent,
    TeacherEvent,
    WeightsEvent,
    WinnerEvent,
)


@dataclass
class RunState:
    start: StartEvent | None = None
    """None if the run was stopped while it read its images."""
    candidates: dict[int, Candidate] = field(default_factory=dict)
    validation_details: dict[int, JsonObject] = field(default_factory=dict)
    """By candidate ID, the task's fields of the event that gave its current weights."""
    probe_count: int = 0
    prediction_errors: list[float] = field(default_factory=list)
    """The latency model's relative error on each measurement that it had not been fitted to."""
    winner_id: int | None = None
    teacher_id: int | None = None
    baseline: BaselineEvent | None = None
    """None in a space that has no unmodified backbones."""
    memory: MemoryUsage | None = None
    """The usage with the highest peak of any search or training."""
    plans: list[PlanEvent] = field(default_factory=list)
    infeasible: list[InfeasibleEvent] = field(default_factory=list)
    finished_commands: set[int | None] = field(default_factory=set)

    @classmethod
    def from_events(cls, events: Iterable[Event]) -> "RunState":
        state = cls()
        for event in events:
            state.apply(event)
        return state

    def apply(self, event: Event) -> None:
        memory = event.memory
        if memory and (self.memory is None or memory.peak_bytes > self.memory.peak_bytes):
            self.memory = memory
        match event:
            case StartEvent():
                self.start = event
            case PlanEvent():
                self.plans.append(event)
            case InfeasibleEvent():
                self.infeasible.append(event)
            case ProbeEvent() | FinalistEvent():
                self._apply_measurement(event)
            case DerivedEvent() if event.predicted_ms:
                self.prediction_errors.append(event.predicted_ms / event.latency.p50 - 1)
            case WeightsEvent():
                self._apply_weights(event)
            case TeacherEvent():
                self.teacher_id = event.id
            case BaselineEvent():
                self.baseline = event
            case WinnerEvent():
                self.winner_id = event.id
            case FinishedEvent():
                self.finished_commands.add(event.command)

    @property
    def conditions(self) -> MeasurementConditions | None:
        return self.start.conditions if self.start else None

    @property
    def latency_budget_ms(self) -> float | None:
        return self.start.latency_budget_ms if self.start else None

    @property
    def is_search(self) -> bool:
        """False if the run began by training one given network."""
        return self.start is None or self.start.space is not None

    @property
    def is_search_unfinished(self) -> bool:
        return self.is_search and FIRST_COMMAND not in self.finished_commands

    def get_reference_ms(self, conditions: MeasurementConditions) -> float | None:
        """Return the run's reference latency, or None if `conditions` are not the run's."""
        return self.start.reference_ms if self.start and conditions == self.conditions else None

    def get_teacher(self, student: Candidate) -> Candidate | None:
        """Return the run's teacher if it ranks above `student`."""
        if self.teacher_id is None:
            return None
        teacher = self.candidates[self.teacher_id]
        return teacher if teacher.score.ranking_key < student.score.ranking_key else None

    def compute_front(self) -> list[Candidate]:
        """Return the timed candidates that are Pareto-optimal, final or the winner, by latency."""
        front, min_error = [], float("inf")
        points = [
            (candidate.latency.p50, candidate.score.error, candidate)
            for candidate in self.candidates.values()
            if candidate.latency
        ]
        for _, error, candidate in sorted(points, key=lambda point: point[:2]):
            if error < min_error or candidate.id == self.winner_id or candidate.final:
                front.append(candidate)
            # A final training would dominate every slower network that has had only a short one.
            if not candidate.final:
                min_error = min(min_error, error)
        return front

    def get_candidate(self, candidate_id: int | None = None) -> Candidate:
        """Return the candidate with this ID, or the winner. Raises EdgenasError if it is absent."""
        candidate_id = self.winner_id if candidate_id is None else candidate_id
        if candidate_id in self.candidates:
            return self.candidates[candidate_id]
        if candidate_id is not None:
            message = f"This run has no candidate {candidate_id}."
        elif self.is_search:
            message = (
                "This run has no winner: its search is still running, or needs "
                "`edgenas search --resume`."
            )
        else:
            message = (
                "This run has no trained network: its training is still running, or needs "
                "`edgenas train --resume`."
            )
        if self.candidates:
            message += f" --candidate takes an ID below {len(self.candidates)}"
            front_ids = ", ".join(str(candidate.id) for candidate in self.compute_front())
            message += f"; on the front: {front_ids}." if front_ids else "."
        raise EdgenasError(message)

    def _apply_weights(self, event: WeightsEvent) -> None:
        fields = dict(self.candidates.get(event.id) or ())
        for name in Candidate.model_fields.keys() & event.model_fields_set:
            fields[name] = getattr(event, name)
        self.candidates[event.id] = Candidate(**fields)
        # In run format 1, a `repaired` event has only some of the fields of the original.
        repeated = self.validation_details[event.id] if isinstance(event, RepairedEvent) else {}
        self.validation_details[event.id] = repeated | event.task_fields

    def _apply_measurement(self, event: ProbeEvent | FinalistEvent) -> None:
        if event.latency is None:
            return
        # A finalist that was already timed is not another network.
        if isinstance(event, ProbeEvent) or event.predicted_ms is not None:
            self.probe_count += 1
        if event.predicted_ms is not None:
            self.prediction_errors.append(event.predicted_ms / event.latency.p50 - 1)
        if event.id is not None:
            candidate = self.candidates[event.id]
            self.candidates[event.id] = candidate.model_copy(update={"latency": event.latency})
