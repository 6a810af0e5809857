"""The kinds of job, their results, and the interface of whatever runs them."""

from collections.abc import Collection
from concurrent.futures import Future
from typing import Generic, Literal, NamedTuple, Protocol, TypeVar

from edgenas.algorithms.darts.records import SupernetResult, SupernetSearchSetup
from edgenas.core.records import (
    Architecture,
    JsonObject,
    Measurement,
    MeasurementConditions,
    MemoryUsage,
    Record,
    Schedule,
    Score,
)
from edgenas.data.cache import ImageCache
from edgenas.tasks.spec import TaskSpec
from edgenas.training.checkpoint import Checkpoint
from edgenas.training.trainer import TrainingCallbacks

ResultT = TypeVar("ResultT")


class Job(Record, Generic[ResultT]):
    """A serializable unit of work whose result is a `ResultT`."""

    task: TaskSpec


class MeasureJob(Job[Measurement]):
    architecture: Architecture
    careful: bool = False
    """Time it for longer, and never from the latency cache."""
    timed: bool = True
    """If false, only the parameters and multiply-adds are counted."""


class InitialWeights(Record):
    source: Literal["model", "supernet", "backbone"]
    """What `tensors` holds: this model's weights, those of a supernet that contains it, or those
    of another model with the same backbone."""
    tensors: bytes
    """A safetensors file."""


class Teacher(Record):
    architecture: Architecture
    weights: bytes


class TrainJobResult(Record):
    score: Score
    details: JsonObject
    """The task's fields of a `trained` event."""
    weights: bytes
    cost_s: float
    seconds_per_image: float | None


class ResumableJob(Job[ResultT], Generic[ResultT]):
    """A job that trains, and so can continue from a checkpoint."""

    checkpoint: Checkpoint | None = None
    """The latest from an earlier attempt at the same job."""
    memory_fraction: float = 1.0
    """The fraction of the available memory to plan for."""


class TrainJob(ResumableJob[TrainJobResult]):
    architecture: Architecture
    schedule: Schedule
    initial_weights: InitialWeights | None = None
    """With None, the recipe initializes the model."""
    teacher: Teacher | None = None
    previous_epochs: float = 0.0


class SupernetJob(ResumableJob[SupernetResult]):
    setup: SupernetSearchSetup


class WorkerStatus(NamedTuple):
    memory: MemoryUsage
    worker: str | None = None
    """On a cluster, the sender's name if a message has arrived since the last status."""


class Executor(Protocol):
    """Runs jobs, and never trains on a machine that is measuring. It never writes to the run.

    A job that runs out of memory, diverges or fails to build raises InfeasibleModelError.
    """

    conditions: MeasurementConditions
    reference_ms: float | None
    device: str
    """What trains: "cpu", "cuda" or "cluster"."""

    @property
    def trainer_count(self) -> int:
        """The number of trainings that can currently run at once."""

    @property
    def can_measure_now(self) -> bool:
        """False if a measurement would wait for a running job."""

    def list_earlier_latencies(self) -> list[tuple[Architecture, float]]:
        """Return the latest latencies in ms that other runs measured under `conditions`."""

    def set_images(self, images: ImageCache) -> None:
        """Provide the examples. Call this before the first training."""

    def run(self, job: Job[ResultT], callbacks: TrainingCallbacks | None = None) -> ResultT:
        """Run `job` and wait for its result."""

    def submit(
        self, job: Job[ResultT], callbacks: TrainingCallbacks | None = None
    ) -> "Future[ResultT]":
        """Start `job`. Its future completes at once, or during a later `wait` or `run`."""

    def wait(
        self, futures: Collection["Future[ResultT]"], timeout_s: float
    ) -> "Future[ResultT] | None":
        """Return a completed future, or None after `timeout_s`. Callbacks are called from here."""

    def get_status(self) -> WorkerStatus:
        """Return what each event records of the process that does the work."""
