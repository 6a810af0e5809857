"""The events of a run's log, one class for each kind. docs/formats.md describes their JSON form.

State that one algorithm owns, such as a supernet's layout, is a JSON object that its owner parses.
"""

import functools
from typing import Annotated, Any, Literal, Union

from pydantic import Discriminator, Field, Tag, TypeAdapter

from edgenas.core.records import (
    Architecture,
    EpochReport,
    ExtensibleRecord,
    Genotype,
    ImageSize,
    JsonObject,
    Latency,
    Measurement,
    MeasurementConditions,
    MemoryUsage,
    Record,
    Schedule,
    Score,
    Stage,
    StepPlan,
)

FIRST_COMMAND = 0
"""The index of the command that created the run. Each later `edgenas train` takes the next."""

FailedStep = Literal[
    "probe", "pilot", "candidate", "promotion", "finalist", "teacher", "full training"
]


class Event(Record):
    """The fields that the recorder adds to every event, except that an `export` has none."""

    event: str
    command: int | None = None
    elapsed_s: float = 0.0
    memory: MemoryUsage | None = None
    worker: str | None = None

    def to_json(self) -> JsonObject:
        """Return the stored form, which omits the optional fields that were never set."""
        unset = type(self).model_fields.keys() - self.model_fields_set - {"event"}
        return self.model_dump(mode="json", exclude=unset)


class BuildCosts(Record):
    """What TensorRT builds have cost before a search begins."""

    build_s: float
    """The duration of one build."""
    spent_s: float


class SearchStartEvent(Event):
    """An event from which a CA-NAS search counts its time and its builds."""

    builds: BuildCosts | None = None
    """None unless latency is measured in TensorRT."""
    earlier: list[tuple[Architecture, float]] = []  # noqa: RUF012 - pydantic copies it
    """Networks and their latencies in ms, which previous runs measured on this device."""


class StartEvent(SearchStartEvent):
    event: Literal["start"] = "start"
    task: JsonObject = {}  # noqa: RUF012
    """The TaskSpec. `tasks.registry.load_spec` parses it."""
    classes: list[str] = []  # noqa: RUF012
    conditions: MeasurementConditions
    reference_ms: float | None
    """The reference model's usual latency, to which the run's latencies are corrected."""
    latency_budget_ms: float | None
    device: str
    cluster: str | None = None
    input_sizes: list[ImageSize]
    train_images: int
    val_images: int
    unreadable: dict[str, str]
    """The decoding error of each unreadable image, by path."""
    overlap: dict[str, int] | None = None
    """By split, the number of images with a near-duplicate in an earlier split."""
    space: str | None = None
    """None if the run trains one network and searches for none."""
    space_reason: str | None = None
    op_prices: JsonObject | None = None
    """The latency model of a supernet search with a budget."""
    encoder: str | None = None
    """The file of initial backbone weights that was copied from another run."""


class TrainEvent(Event):
    """A later `edgenas train` begins."""

    event: Literal["train"] = "train"
    request: JsonObject


class ResumeEvent(Event):
    event: Literal["resume"] = "resume"
    request: JsonObject


class StoppedEvent(Event):
    """A command ended early through an exception or a signal that it could handle."""

    event: Literal["stopped"] = "stopped"
    reason: str


class StageEvent(Event):
    event: Literal["stage"] = "stage"
    name: str


class FinishedEvent(Event):
    event: Literal["finished"] = "finished"


class MeasurementEvent(Event):
    """An event that holds a network's size and latency."""

    latency: Latency | None
    params: int
    macs: int
    stages: list[Stage]

    @property
    def measurement(self) -> Measurement:
        return Measurement(
            latency=self.latency, params=self.params, macs=self.macs, stages=self.stages
        )


class ProbeEvent(MeasurementEvent):
    """A proposal was timed ("probe"), or only counted to save a TensorRT build ("estimate")."""

    event: Literal["probe", "estimate"]
    genotype: Genotype
    source: str
    predicted_ms: float | None
    memo: JsonObject
    """The cultural search's random state and hyperparameters."""
    cost_s: float
    id: int | None = None
    """Set if the genotype is already a candidate."""
    careful: bool = False


class FinalistEvent(MeasurementEvent):
    """A candidate was timed carefully."""

    event: Literal["finalist"] = "finalist"
    id: int
    genotype: Genotype
    latency: Latency
    predicted_ms: float | None
    """Set if the candidate had no measured latency."""
    cost_s: float


class PilotEvent(Event):
    """A few training steps were timed, and their weights discarded."""

    event: Literal["pilot"] = "pilot"
    seconds_per_image: float | None
    genotype: Genotype | None = None
    id: int | None = None


class HalvingScheduleEvent(Event):
    event: Literal["ladder"] = "ladder"
    epochs: tuple[float, ...]
    """A candidate's cumulative epochs after each rung."""


class ExploredEvent(Event):
    """Every candidate has had its first training."""

    event: Literal["explored"] = "explored"


class RungEvent(Event):
    """The plan for one rung of successive halving."""

    event: Literal["rung"] = "rung"
    index: int
    ids: list[int]
    epochs: float
    """The additional epochs for each of `ids`."""
    seconds: list[float | None]
    """The timeout for each of `ids`. It is empty if the rung is skipped."""


class PlanEvent(Event):
    """A training chose or changed its memory plan."""

    event: Literal["plan"] = "plan"
    summary: str
    plan: StepPlan
    reason: str
    batch_size: int
    predicted_bytes: int
    resident_images: bool | None = None
    """Whether the training images are in the device's memory, if that is known."""


class CheckpointEvent(Event):
    event: Literal["checkpoint"] = "checkpoint"
    architecture: Architecture
    parent: str | None
    """The weights file that the training began from. With `architecture`, it identifies it."""
    position: JsonObject
    """The TrainerState."""
    file: str
    schedule: Schedule | None = None


class WeightsEvent(Event, ExtensibleRecord):
    """A training produced weights. The event holds all that is needed to repeat it.

    Its task fields are the details of the last validation.
    """

    id: int
    score: Score
    weights: str
    cost_s: float
    seconds_per_image: float | None
    schedule: Schedule
    parent: str | None
    """The weights file that the training began from."""
    teacher: str | None = None
    """The weights file of the distillation's teacher."""


class CandidateEvent(WeightsEvent, MeasurementEvent):
    """A network's first training ended."""

    event: Literal["candidate"] = "candidate"
    architecture: Architecture
    summary: str
    genotype: Genotype | None = None
    """None, like `source` and `memo`, unless the cultural search proposed the network."""
    source: str | None = None
    memo: JsonObject | None = None


class PromotionEvent(WeightsEvent):
    event: Literal["promotion"] = "promotion"
    rung: int | Literal["teacher"]


class TrainedEvent(WeightsEvent):
    """A final training ended. The network's own fields are set if it was not yet a candidate."""

    event: Literal["trained"] = "trained"
    final: bool
    architecture: Architecture | None = None
    summary: str | None = None
    latency: Latency | None = None
    params: int | None = None
    macs: int | None = None
    stages: list[Stage] | None = None


class RepairedEvent(WeightsEvent):
    """Missing or damaged weights were trained again."""

    event: Literal["repaired"] = "repaired"


class DiscardedEvent(Event):
    """A final training scored worse than its initial weights, which the candidate retains."""

    event: Literal["discarded"] = "discarded"
    id: int
    score: Score


class InfeasibleEvent(Event):
    """A network did not fit in memory, diverged, or did not build."""

    event: Literal["infeasible"] = "infeasible"
    summary: str
    during: FailedStep
    cause: str
    reason: str
    # The rest are the fields that the failed step's own event would have had.
    id: int | None = None
    genotype: Genotype | None = None
    source: str | None = None
    predicted_ms: float | None = None
    memo: JsonObject | None = None
    careful: bool = False
    cost_s: float = 0.0
    rung: int | Literal["teacher"] | None = None
    contender: int | None = None


class BeliefsEvent(Event):
    """A snapshot of the cultural search's belief space."""

    event: Literal["beliefs"] = "beliefs"
    candidates: int
    shares: dict[str, float]
    """Each knowledge source's fraction of the offspring."""
    tallies: dict[str, dict[str, int]]
    """Each knowledge source's counts of "children" and "successes"."""
    norms: dict[str, list[float]]
    error_interval: list[float]
    latency_interval_ms: list[float]


class BaselineEvent(Event):
    """The best unmodified backbone within the budget, scored before any final training."""

    event: Literal["baseline"] = "baseline"
    id: int | None
    """None if no unmodified backbone meets the budget."""
    score: Score | None = None
    winner_score: Score | None = None


class DistillationPlanEvent(Event):
    event: Literal["teaching"] = "teaching"
    contenders: list[Architecture]
    seconds: float | None
    timed: bool
    """Whether the contenders' latencies are measured."""


class TeacherEvent(Event):
    event: Literal["teacher"] = "teacher"
    id: int


class WinnerEvent(Event):
    event: Literal["winner"] = "winner"
    id: int


class EpochEvent(Event, EpochReport):
    event: Literal["epoch"] = "epoch"
    id: int


class SupernetEvent(Event):
    """A supernet search begins."""

    event: Literal["supernet"] = "supernet"
    protocol: JsonObject
    """The SupernetSearchConfig."""
    seconds: float | None
    ops: list[str]
    edges: list[tuple[int, int]]
    """Each edge's node and source."""


class SupernetEpochEvent(Event, ExtensibleRecord):
    """An epoch of a supernet search. Its task field is the metric, as `val_KEY`."""

    event: Literal["epoch"] = "epoch"
    epoch: int
    phase: str
    steps: int
    train_loss: float
    val_loss: float
    params: int
    predicted_ms: float | None
    cells: list[JsonObject]
    mixtures: list[list[list[float | None]]]
    """Indexed by table, edge and op. None for a pruned op."""
    pruned: list[list[int]]
    """The table, edge and op indices of each op that this epoch pruned."""
    grown: list[tuple[int, int]]
    """Each new cell's ID and its parent's."""


class SupernetSearchedEvent(Event):
    """A supernet search ended."""

    event: Literal["searched"] = "searched"
    layout: JsonObject
    logits: list[list[list[float]]]
    step_fraction: float = Field(
        validation_alias="share_of_steps", serialization_alias="share_of_steps"
    )
    """The fraction of the configured steps that fitted in the time."""
    file: str | None
    """The weights that the derived networks inherit, if the algorithm never resets them."""


class DerivedEvent(MeasurementEvent):
    """A network was derived from the supernet and timed. The last one is the search's result."""

    event: Literal["derived"] = "derived"
    architecture: Architecture
    latency: Latency
    predicted_ms: float | None
    cost_s: float


class SubnetSearchEvent(SearchStartEvent):
    """CA-NAS starts to search the trained supernet."""

    event: Literal["inside"] = "inside"


class ExportEvent(Event):
    event: Literal["export"] = "export"
    id: int
    report: JsonObject


_EVENT_TYPES: dict[str, type[Event]] = {
    "start": StartEvent,
    "train": TrainEvent,
    "resume": ResumeEvent,
    "stopped": StoppedEvent,
    "stage": StageEvent,
    "finished": FinishedEvent,
    "probe": ProbeEvent,
    "estimate": ProbeEvent,
    "finalist": FinalistEvent,
    "pilot": PilotEvent,
    "ladder": HalvingScheduleEvent,
    "explored": ExploredEvent,
    "rung": RungEvent,
    "plan": PlanEvent,
    "checkpoint": CheckpointEvent,
    "candidate": CandidateEvent,
    "promotion": PromotionEvent,
    "trained": TrainedEvent,
    "repaired": RepairedEvent,
    "discarded": DiscardedEvent,
    "infeasible": InfeasibleEvent,
    "beliefs": BeliefsEvent,
    "baseline": BaselineEvent,
    "teaching": DistillationPlanEvent,
    "teacher": TeacherEvent,
    "winner": WinnerEvent,
    "epoch": EpochEvent,
    "supernet": SupernetEvent,
    "supernet epoch": SupernetEpochEvent,
    "searched": SupernetSearchedEvent,
    "derived": DerivedEvent,
    "inside": SubnetSearchEvent,
    "export": ExportEvent,
}


def parse_event(stored: Any) -> Event:
    """Return the typed event for a line's JSON value. Raises pydantic's ValidationError."""
    return _get_adapter().validate_python(stored)


def _get_tag(stored: Any) -> str | None:
    if not isinstance(stored, dict) or not isinstance(kind := stored.get("event"), str):
        return None
    # Both kinds of epoch are stored as "epoch".
    return "supernet epoch" if kind == "epoch" and "phase" in stored else kind


@functools.cache
def _get_adapter() -> TypeAdapter[Event]:
    members: Any = tuple(Annotated[kind, Tag(tag)] for tag, kind in _EVENT_TYPES.items())
    union: Any = Union[members]  # noqa: UP007 - the members are computed
    return TypeAdapter(Annotated[union, Discriminator(_get_tag)])
