"""The section for each trained model: its learning curves, the task's tables and its exports."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from edgenas.core.formatting import capitalize_label
from edgenas.core.records import JsonObject
from edgenas.core.sections import Matrix, Section
from edgenas.report.html import charts
from edgenas.report.html.charts import Chart
from edgenas.runs.events import DiscardedEvent, EpochEvent, Event, ExportEvent, WeightsEvent
from edgenas.runs.state import RunState
from edgenas.tasks.reporter import TaskReporter

_HISTORY_EVENTS = (WeightsEvent, EpochEvent, DiscardedEvent, ExportEvent)


class CurvePoint(NamedTuple):
    """One validation during a final training."""

    epoch: float
    """Counted from the start of the candidate's first training."""
    train_loss: float
    val_loss: float
    val_metric: float


@dataclass
class ModelHistory:
    """One candidate's final trainings, and the exports of its current weights."""

    total_epochs: float = 0.0
    curves: dict[int | None, list[CurvePoint]] = field(default_factory=lambda: defaultdict(list))
    """By the index of the command that ran the training."""
    has_discarded_training: bool = False
    exports: dict[tuple[str, str], JsonObject] = field(default_factory=dict)
    """The latest report for each precision and runtime, in chronological order."""

    def apply(self, event: Event, metric_key: str) -> None:
        match event:
            case WeightsEvent():
                self.total_epochs = event.score.epochs
                self.exports.clear()
            case EpochEvent():
                epoch, value = self.total_epochs + event.epoch, event.task_fields[metric_key]
                point = CurvePoint(epoch, event.train_loss, event.val_loss, value)
                self.curves[event.command].append(point)
            case DiscardedEvent():
                self.has_discarded_training = True
            case ExportEvent():
                key = event.report["precision"], event.report["runtime"]
                self.exports.pop(key, None)
                self.exports[key] = event.report

    def get_latest_export(self, precision: str | None = None) -> JsonObject | None:
        """Return the latest report at `precision`, or with None at any precision."""
        for report in reversed(self.exports.values()):
            if precision in (None, report["precision"]):
                return report
        return None


class ModelView(NamedTuple):
    """What the page shows for one trained model."""

    candidate_id: int
    curves: list[Chart]
    sections: list[Section | Matrix]
    is_exported: bool


def collect_histories(events: Sequence[Event], metric_key: str) -> dict[int, ModelHistory]:
    """Return the history of each candidate that has had a final training or an export, by ID."""
    ids = {event.id for event in events if isinstance(event, (EpochEvent, ExportEvent))}
    histories = {candidate_id: ModelHistory() for candidate_id in sorted(ids)}
    for event in events:
        if isinstance(event, _HISTORY_EVENTS) and event.id in histories:
            histories[event.id].apply(event, metric_key)
    return histories


def find_latest_export(
    events: Sequence[Event], histories: dict[int, ModelHistory]
) -> JsonObject | None:
    """Return the run's latest export whose weights have not been trained further since."""
    for event in reversed(events):
        if isinstance(event, ExportEvent) and (report := histories[event.id].get_latest_export()):
            return report
    return None


def build_model_view(
    candidate_id: int, history: ModelHistory, state: RunState, reporter: TaskReporter
) -> ModelView:
    """Return the curves and tables of one candidate, which may still be in its first training."""
    sections: list[Section | Matrix] = []
    if state.start and (candidate := state.candidates.get(candidate_id)):
        details = state.validation_details[candidate_id]
        precision = state.start.conditions.precision
        report = history.get_latest_export(precision) or history.get_latest_export()
        sections += reporter.build_model_sections(candidate, details, state.start)
        sections += reporter.build_error_sections(details, report, state.start)
    if history.exports:
        sections.append(_build_precision_section(list(history.exports.values()), reporter))
    curves = _build_learning_curves(candidate_id, history, reporter) if history.curves else []
    return ModelView(candidate_id, curves, sections, is_exported=bool(history.exports))


def _build_learning_curves(
    candidate_id: int, history: ModelHistory, reporter: TaskReporter
) -> list[Chart]:
    # A None separates two trainings, so that Plotly does not connect their lines.
    points = [point for curve in history.curves.values() for point in (*curve, None)][:-1]

    def create_curve(name: str, attribute: str, color: str, dash: str = "solid") -> JsonObject:
        x = [point.epoch if point else None for point in points]
        y = [getattr(point, attribute) if point else None for point in points]
        trace = charts.create_line(name, x, y, color, dash=dash)
        return trace | {"mode": "lines+markers", "marker": {"color": color, "size": 5}}

    metric, metric_note = reporter.metric, reporter.metric_note
    if history.has_discarded_training:
        metric_note = "A training scored worse than its initial weights, so it was discarded."
    losses = [loss for point in points if point for loss in (point.train_loss, point.val_loss)]
    x_axis = charts.create_axis("Total epochs")
    return [
        Chart(
            f"loss-{candidate_id}",
            "Loss",
            reporter.loss_note,
            [
                create_curve("Training", "train_loss", charts.BLUE, "dot"),
                create_curve("Validation", "val_loss", charts.ORANGE),
            ],
            {"xaxis": x_axis, "yaxis": charts.create_auto_scale_axis("Loss", losses)},
        ),
        Chart(
            f"{metric.key}-{candidate_id}",
            capitalize_label(metric.label),
            metric_note,
            [create_curve("Validation", "val_metric", charts.ORANGE)],
            {"xaxis": x_axis, "yaxis": charts.create_metric_axis(metric)},
        ),
    ]


def _build_precision_section(reports: Sequence[JsonObject], reporter: TaskReporter) -> Section:
    """Return a row for each export, and for each precision that the latest was compared with."""
    latest_metrics = reporter.format_precision_metrics(reports[-1])
    columns = list(latest_metrics.get(reports[-1]["precision"], {}))
    exported_precisions = {report["precision"] for report in reports}
    rows = [
        (precision, *(cells[column] for column in columns), "not exported", "", "")
        for precision, cells in latest_metrics.items()
        if precision not in exported_precisions
    ]
    for report in reports:
        cells = reporter.format_precision_metrics(report).get(report["precision"], {})
        median = f"{report['latency_ms']['p50']:.3g}"
        row = (
            report["precision"],
            *(cells[column] for column in columns),
            f"{median} (over the budget)" if report["meets_budget"] is False else median,
            f"{report['latency_ms']['p99']:.3g}",
            f"{report['runtime']} on {report['device']}",
        )
        rows.append(row)
    return Section(
        f"{capitalize_label(reporter.metric.label)} and latency by precision",
        rows,
        ("Precision", *columns, "Median, ms", "p99, ms", "Timed in"),
        charts.join_sentences(
            reporter.precision_note, "An export at another precision adds a row."
        ),
    )
