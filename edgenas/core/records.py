"""The values that pass between packages and into a run's files."""

from dataclasses import dataclass
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

JsonObject = dict[str, Any]

Genotype = tuple[int, ...]
"""For each gene, the index of its value."""

Architecture = JsonObject
"""A network in JSON form. Its "space" key selects the builder, and "head" configures the head."""

ImageSize = tuple[int, int]
"""Height and width in pixels."""

Precision = Literal["fp32", "fp16", "int8"]

Amp = Literal["off", "bf16", "fp16"]


@dataclass(frozen=True)
class Gene:
    name: str
    size: int
    ordered: bool = False
    """Whether adjacent values give similar networks."""


class Record(BaseModel):
    """An immutable, serializable value that rejects unknown fields.

    A field's alias is its stored key, which a released format fixes.
    """

    # Building every validator at import would slow each command's start.
    model_config = ConfigDict(frozen=True, extra="forbid", populate_by_name=True, defer_build=True)

    def model_dump(self, **options: Any) -> JsonObject:
        return super().model_dump(**{"by_alias": True, **options})


class ExtensibleRecord(Record):
    """A record to which a task adds fields of its own."""

    model_config = ConfigDict(extra="allow")

    @property
    def task_fields(self) -> JsonObject:
        return self.model_extra or {}


class PaperRecipe(Record):
    """The DARTS papers' final training: clipped SGD, with random crops and mirroring."""

    learning_rate: float
    decay: Literal["cosine", "linear"]
    weight_decay: float
    label_smoothing: float = 0.0
    cutout: float = 0.0
    """The side of the erased square, as a fraction of the image's side."""


class Schedule(Record):
    """The length, batch size and seed of one training."""

    epochs: float
    """With 0, the network's batch norm is recalibrated and the network is validated."""
    batch_size: int
    seconds: float | None = None
    """The timeout. The schedule is compressed into it if `epochs` would take longer."""
    fill_time: bool = False
    """Train for all of `seconds`, and treat `epochs` as an estimate."""
    seed: int = 0
    test_transforms: bool = Field(
        default=False, validation_alias="may_alter", serialization_alias="may_alter"
    )
    """Test whether mirroring and zooming preserve the targets, and if so train with them. Only
    for a final training: a barely trained network would pass the test on any data."""
    paper: PaperRecipe | None = None
    """Replaces the default recipe."""


class StepPlan(Record):
    """How a training step is executed. The logical batch is the same under every plan."""

    amp: Amp = "off"
    micro_batch_size: int
    """The maximum number of images in one forward pass."""
    checkpointed_blocks: int = 0
    """The number of leading blocks that recompute their activations."""
    cuda_graph: bool = False


class MeasurementConditions(Record):
    """The device and runtime of a latency. Latencies compare only under equal conditions."""

    device: str
    runtime: str
    runtime_version: str
    precision: Precision
    threads: int = 1
    power_mode: str | None = None

    def __str__(self) -> str:
        parts = [self.device, f"{self.runtime} {self.runtime_version}", self.precision]
        if self.runtime == "onnxruntime":
            parts.append("1 thread" if self.threads == 1 else f"{self.threads} threads")
        if self.power_mode:
            parts.append(f"power mode {self.power_mode}")
        return ", ".join(parts)


class BoardState(Record):
    """Telemetry during one measurement. A field is None if the device does not report it."""

    power_mode: str | None
    clock_mhz: float | None
    celsius: float | None
    watts: float | None
    """The whole module's power, if the measurement was long enough for its sensors."""


class GpuTiming(Record):
    compute_ms: float
    """The median latency without the copies and the host's overhead."""
    cuda_graph: bool
    energy_mj: float | None
    """Per call, with calls issued back to back."""
    build_s: float


class Latency(Record):
    """Milliseconds for one synchronous batch-1 call."""

    p50: float
    p95: float
    p99: float
    calls: int
    drift: float = 1.0
    """The reference model's latency during this measurement, divided by its usual latency.
    The percentiles have been divided by it."""
    gpu: GpuTiming | None = None
    board: BoardState | None = None


class MemoryUsage(Record):
    """A command's memory, including its child processes."""

    kind: str
    budget_bytes: int
    limit_bytes: int
    """`budget_bytes`, or less if other programs leave less available."""
    used_bytes: int
    peak_bytes: int


class Stage(Record):
    """The stem, the head or a stage between them, as it is in the exported graph."""

    name: str
    layers: str
    output_shape: list[int]
    macs: int


class Measurement(Record):
    """A network's size, and its cost for one image."""

    latency: Latency | None
    """None if the network was counted and not timed."""
    params: int
    macs: int
    stages: list[Stage]
    warnings: list[str] = Field(default=[], exclude=True)
    """The task's, for a user who chose this network."""


class Score(Record):
    """A network's result on the validation images, as its task computes it."""

    error: float
    """1 minus the task's primary metric as a fraction. The search minimizes it."""
    standard_error: float
    ranking_key: float
    """Orders candidates for promotion, tie-breaking and teaching. Lower is better."""
    loss: float
    images: int
    effective_images: float | None = None
    """With weighted images, the number of unweighted ones that give the same variance."""
    epochs: float
    """The total training of these weights."""


class EpochReport(ExtensibleRecord):
    """A validation during a training, and the augmentation in use. The metric is `val_KEY`."""

    epoch: float
    train_loss: float
    val_loss: float
    mirror: bool
    shift: float
    erase: float
    zoom: float = 0.0


class Candidate(Record):
    """A trained network, as of the run's latest event."""

    id: int
    architecture: Architecture
    summary: str
    params: int
    macs: int
    stages: list[Stage]
    latency: Latency | None
    """None if the network has not been timed."""
    score: Score
    weights: str
    """The file's name in the run's weights directory."""
    final: bool = False
    """Whether it has had a final training, and not only the search's short ones."""
