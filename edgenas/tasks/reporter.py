"""The part of a task that adds content to the reports. It needs no torch."""

from typing import ClassVar, Generic

from edgenas.core.formatting import format_count, format_epoch_count, format_short_count
from edgenas.core.records import Candidate, JsonObject
from edgenas.core.sections import Matrix, Row, Section, Tile
from edgenas.runs.events import StartEvent
from edgenas.tasks.spec import SpecT


class TaskReporter(Generic[SpecT]):
    """Supplies a task's rows, tiles, tables and matrices. Every method has a default.

    In all methods, `report` is a bundle's report.json, and `details` are the task's fields of the
    event that gave `candidate` its current weights. After a short training they may be empty.
    """

    metric_note: ClassVar[str] = ""
    """Defines the validation metric, under the front and the learning curve."""
    latency_definition: ClassVar[str] = "the measured median"
    """Completes "Latency is", under the front."""
    loss_note: ClassVar[str] = ""
    """Defines the loss, under the learning curve."""
    precision_note: ClassVar[str] = ""
    """Defines the values of `format_precision_metrics`."""
    prediction_unit: ClassVar[str] = "image"
    """The unit of work that a latency is for."""
    evaluate_command: ClassVar[str | None] = None
    """The edgenas command that evaluates a run of this task, if there is one."""

    def __init__(self, spec: SpecT) -> None:
        self.spec = spec
        self.metric = spec.primary_metric

    def build_metric_tiles(
        self, candidate: Candidate, details: JsonObject, report: JsonObject | None
    ) -> list[Tile]:
        """Return the winner's headline metrics. `report` is None until the winner is exported."""
        score = candidate.score
        note = f"On {format_count(score.images, 'image')}, {describe_training(candidate)}"
        name = f"Validation {self.metric.label}"
        return [Tile(name, self.metric.format_error(score.error), note)]

    def build_macs_tile(self, candidate: Candidate, report: JsonObject | None) -> Tile:
        """Return the winner's multiply-adds."""
        note = f"{candidate.macs:,} per {self.prediction_unit}"
        return Tile("Multiply-adds", format_short_count(candidate.macs), note)

    def build_model_sections(
        self, candidate: Candidate, details: JsonObject, start: StartEvent
    ) -> list[Section | Matrix]:
        """Return the description of a trained model, for the terminal and the page."""
        return []

    def build_error_sections(
        self, details: JsonObject, report: JsonObject | None, start: StartEvent
    ) -> list[Section | Matrix]:
        """Return the breakdown of a trained model's errors, which only the page shows."""
        return []

    def format_precision_metrics(self, report: JsonObject) -> dict[str, dict[str, str]]:
        """Return the task's cells of the table of precisions, by precision and column name."""
        return {}

    def list_export_rows(self, report: JsonObject) -> list[Row]:
        """Return the task's rows of the table "Exported model"."""
        return []

    def describe_export_costs(self, report: JsonObject) -> str:
        """Return a note on what the export's latency and multiply-adds include."""
        return ""

    def build_export_sections(self, report: JsonObject) -> list[Section | Matrix]:
        """Return the sections that follow the table "Exported model"."""
        return []

    def list_export_warnings(self, report: JsonObject) -> list[str]:
        """Return the warnings that `edgenas export` prints about the test results."""
        return []


def describe_training(candidate: Candidate) -> str:
    """Return the training's length, and say so if it makes the score an estimate."""
    length = f"after {format_epoch_count(candidate.score.epochs)}"
    return length if candidate.final else f"an estimate {length}, with no final training"


def describe_test_images(report: JsonObject) -> str:
    """Return the number of images that an export was tested on, and of any that it skipped."""
    text = format_count(report["test_images"], "image")
    unreadable_count = report["test_images_unreadable"]
    return f"{text}, excluding {unreadable_count:,} unreadable" if unreadable_count else text
