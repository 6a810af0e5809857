"""The requests that a coordinator sends to a worker, and the worker's replies.

Annotations that would import torch are strings, because an export's coordinator needs no torch.
"""

from typing import TYPE_CHECKING, Any, NamedTuple

from edgenas.core.records import Architecture, ImageSize, MeasurementConditions, MemoryUsage
from edgenas.device.profiles import LatencySettings

if TYPE_CHECKING:
    from edgenas.core.records import EpochReport
    from edgenas.execution.jobs import MeasureJob, SupernetJob, TrainJob
    from edgenas.exporting.job import ExportJob
    from edgenas.runs.events import SupernetEpochEvent
    from edgenas.training.checkpoint import Checkpoint
    from edgenas.training.plan_reporting import PlanReport


class TrainRequest(NamedTuple):
    job: "TrainJob | SupernetJob"
    example_digests: dict[ImageSize, str]
    """The artifact of the training and validation examples at each input size."""
    backbone_digest: str | None = None
    """The artifact of the pretrained weights file, if the job loads one."""


class MeasureRequest(NamedTuple):
    job: "MeasureJob | None"
    """With None, the result is a TargetInfo."""
    settings: LatencySettings
    reference_ms: float | None


class ExportRequest(NamedTuple):
    job: "ExportJob"
    dataset_digest: str
    """The artifact that replaces the root directory of `job.dataset`."""


WorkerRequest = TrainRequest | MeasureRequest | ExportRequest


class TargetInfo(NamedTuple):
    conditions: MeasurementConditions
    reference_ms: float | None
    earlier_latencies: list[tuple[Architecture, float]]
    """The latencies in ms that other runs measured under `conditions`."""


class ProgressUpdate(NamedTuple):
    fraction: float


class EpochUpdate(NamedTuple):
    report: "EpochReport | SupernetEpochEvent"


class PlanUpdate(NamedTuple):
    report: "PlanReport"


class CheckpointUpdate(NamedTuple):
    checkpoint: "Checkpoint"


class StageUpdate(NamedTuple):
    name: str


class WarningUpdate(NamedTuple):
    text: str


WorkerUpdate = (
    ProgressUpdate | EpochUpdate | PlanUpdate | CheckpointUpdate | StageUpdate | WarningUpdate
)


class WorkerReply(NamedTuple):
    payload: Any
    """A WorkerUpdate while the request runs, and its result at the end."""
    memory: MemoryUsage
    """The worker's memory usage when it sent the reply."""
