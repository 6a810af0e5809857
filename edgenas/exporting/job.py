"""The input and output of an export, in a form that can be sent to another machine."""

from typing import NamedTuple

from edgenas.core.records import Candidate, JsonObject, MeasurementConditions
from edgenas.data.splits import Dataset
from edgenas.device.profiles import LatencySettings
from edgenas.tasks.spec import TaskSpec


class ExportJob(NamedTuple):
    run_id: str
    candidate: Candidate
    weights: bytes
    spec: TaskSpec
    """With its export options set."""
    dataset: Dataset
    latency: LatencySettings
    """The runtime and precision of the bundle."""
    max_batch: int
    latency_budget_ms: float | None
    allow_accuracy_drop: bool
    run_conditions: MeasurementConditions
    run_reference_ms: float | None
    """Under `run_conditions`, latencies are corrected to it so that they compare with the run's."""


class ExportResult(NamedTuple):
    files: dict[str, bytes]
    """The bundle's files by relative path, without the report's."""
    report: JsonObject
