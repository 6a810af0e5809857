"""The chart of memory usage over time, against the budget."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from edgenas.core.records import JsonObject, MemoryUsage
from edgenas.report.formatting import describe_plan
from edgenas.report.html import charts
from edgenas.report.html.charts import Chart
from edgenas.report.summary import summarize_plan
from edgenas.runs.events import Event, PlanEvent

_GIB = 2**30
_MAX_SECONDS_AXIS_S = 600
_LIMIT_VISIBILITY_FRACTION = 0.95


class _Reading(NamedTuple):
    time: float
    """In the unit of the x axis."""
    usage: MemoryUsage
    event: Event


def build_memory_chart(events: Sequence[Event]) -> Chart | None:
    """Plot the usage, peak, budget and plan changes. Returns None if no event has a usage."""
    usages = [(event.memory, event) for event in events if event.memory]
    if not usages:
        return None
    times_s = _compute_times_s([event for _, event in usages])
    unit, unit_s = ("Minutes", 60) if times_s[-1] > _MAX_SECONDS_AXIS_S else ("Seconds", 1)
    readings = [
        _Reading(time_s / unit_s, usage, event)
        for time_s, (usage, event) in zip(times_s, usages, strict=True)
    ]
    sample = charts.downsample(readings)

    def create_line(name: str, field: str, color: str, **style: Any) -> JsonObject:
        return charts.create_line(name, *_get_series(sample, field), color, **style)

    traces = [
        create_line("In use", "used_bytes", charts.BLUE, width=1.5),
        create_line("Peak", "peak_bytes", charts.ORANGE, dash="dot"),
        create_line("Budget", "budget_bytes", charts.BLACK, dash="dash", shape="hv"),
    ]
    if any(
        usage.limit_bytes < _LIMIT_VISIBILITY_FRACTION * usage.budget_bytes for usage, _ in usages
    ):
        traces.append(
            create_line("Left by other programs", "limit_bytes", charts.GRAY, dash="dashdot")
        )
    plan_traces = _create_plan_traces(readings)
    note = charts.join_sentences(
        "Usage is sampled at each event. The peak also covers the time between events.",
        "" if plan_traces else "No training had to reduce its memory usage.",
        charts.describe_downsampling(len(readings), "readings"),
    )
    y_title = f"{charts.escape_label(readings[0].usage.kind)}, GiB"
    layout = {
        "xaxis": charts.create_axis(unit),
        "yaxis": charts.create_axis(y_title, rangemode="tozero"),
    }
    return Chart("usage", "Memory against the budget", note, traces + plan_traces, layout)


def _compute_times_s(events: Sequence[Event]) -> list[float]:
    """Return the events' times on one monotonic clock.

    Each command has a clock of its own, which a resume sets back.
    """
    times_s = [events[0].elapsed_s]
    for previous, event in pairwise(events):
        start_s = previous.elapsed_s if event.command == previous.command else 0
        times_s.append(times_s[-1] + max(event.elapsed_s - start_s, 0))
    return times_s


def _get_series(readings: Sequence[_Reading], field: str) -> tuple[list[float], list[float]]:
    """Return the times, and the values in GiB of a field of MemoryUsage."""
    values_gib = [getattr(reading.usage, field) / _GIB for reading in readings]
    return [reading.time for reading in readings], values_gib


def _create_plan_traces(readings: Sequence[_Reading]) -> list[JsonObject]:
    """Mark each training that began with a memory-saving plan, and each change of plan."""
    initial_plans, changes = [], []
    for reading in readings:
        if not isinstance(event := reading.event, PlanEvent):
            continue
        if event.reason != "start":
            changes.append((reading, event))
        elif event.plan.checkpointed_blocks or event.plan.micro_batch_size < event.batch_size:
            initial_plans.append((reading, event))

    traces = []
    for name, symbol, plans in (
        ("Reduced initial plan", "square-open", charts.downsample(initial_plans)),
        ("Plan change", "triangle-up", charts.downsample(changes)),
    ):
        if plans:
            x, y = _get_series([reading for reading, _ in plans], "used_bytes")
            trace = charts.create_scatter(name, x, y, charts.PURPLE, symbol=symbol)
            trace["text"] = [_format_hover_text(event) for _, event in plans]
            traces.append(trace | {"hovertemplate": "%{text}<extra></extra>"})
    return traces


def _format_hover_text(event: PlanEvent) -> str:
    lines = (describe_plan(summarize_plan(event)), event.reason)
    return "<br>".join(map(charts.escape_label, lines))
