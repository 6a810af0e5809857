"""The candidates' section: two scatter plots, and the panel for the selected candidate."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from edgenas.core.evaluation import MetricSpec
from edgenas.core.formatting import capitalize_label, format_epoch_count, format_short_count
from edgenas.core.records import Candidate, Genotype, JsonObject
from edgenas.report.html import charts
from edgenas.report.html.charts import Chart
from edgenas.runs.events import (
    CandidateEvent,
    DistillationPlanEvent,
    Event,
    ProbeEvent,
    WeightsEvent,
)
from edgenas.runs.state import RunState

_MIN_INVERSION_RATIO = 1.15


class CandidatePoint(NamedTuple):
    """A candidate that has a position on the plots."""

    candidate: Candidate
    latency_ms: float
    """The measured latency, or else the prediction from when the candidate was proposed."""
    first_error: float
    """The error after the first training, which has the same length for all candidates."""
    is_teacher_contender: bool


class NetworkCost(NamedTuple):
    """A timed network's position on the plot of multiply-adds."""

    latency_ms: float
    macs: int


def list_points(events: Sequence[Event], state: RunState) -> list[CandidatePoint]:
    """Return the candidates that have a measured or predicted latency, in training order."""
    predictions_ms: dict[Genotype | None, float | None] = {}
    first_trainings: dict[int, tuple[WeightsEvent, bool]] = {}
    has_distillation_started = False
    for event in events:
        match event:
            case ProbeEvent(event="estimate"):
                predictions_ms[event.genotype] = event.predicted_ms
            case WeightsEvent():
                first_trainings.setdefault(event.id, (event, has_distillation_started))
            case DistillationPlanEvent():
                has_distillation_started = True

    points = []
    for event, is_contender in first_trainings.values():
        candidate = state.candidates[event.id]
        genotype = event.genotype if isinstance(event, CandidateEvent) else None
        latency_ms = candidate.latency.p50 if candidate.latency else predictions_ms.get(genotype)
        if latency_ms:  # a teacher has neither an engine nor a prediction
            points.append(CandidatePoint(candidate, latency_ms, event.score.error, is_contender))
    return points


def list_panels(
    points: Sequence[CandidatePoint], state: RunState, metric: MetricSpec
) -> list[JsonObject]:
    """Return what candidates.js shows for each selectable candidate, fastest first."""
    if not points and state.winner_id is not None:
        return [_create_panel(state.get_candidate(), None, state, metric)]
    return [
        _create_panel(point.candidate, point, state, metric)
        for point in sorted(points, key=lambda point: point.latency_ms)
    ]


def build_pareto_chart(
    points: Sequence[CandidatePoint], state: RunState, metric: MetricSpec
) -> Chart:
    """Plot the validation metric against latency, with the front and the budget."""
    notes = [
        "A hollow marker is an estimate from a short training, which usually rises in a final one."
    ]
    traces = []
    # A final training lifts one candidate far above the others, so the line excludes those.
    front = [
        (member.latency.p50, metric.convert_error(member.score.error))
        for member in state.compute_front()
        if member.latency and not member.final
    ]
    if len(front) > 1:
        latencies_ms, front_values = zip(*front, strict=True)
        best_values = list(accumulate(front_values, max))
        line = charts.create_line("Front", latencies_ms, best_values, charts.SKY_BLUE, shape="hv")
        traces.append(line | {"hoverinfo": "skip"})
        notes.append("The line is the Pareto front of those estimates.")
    values = [metric.convert_error(point.candidate.score.error) for point in points]
    traces += _create_marker_traces(points, state, values, metric.number_format)
    layout = _create_latency_layout([point.latency_ms for point in points], state)
    return Chart(
        "pareto",
        f"{capitalize_label(metric.label)} against latency",
        charts.join_sentences(*notes, _describe_unbuilt_markers(points)),
        traces,
        layout | {"yaxis": charts.create_metric_axis(metric)},
    )


def build_macs_chart(
    points: Sequence[CandidatePoint], events: Sequence[Event], state: RunState
) -> Chart:
    """Plot multiply-adds against latency, including the networks that were only timed."""
    # The search also times the space's fastest network, which would compress the axes.
    min_latency_ms = min(point.latency_ms for point in points) / 2
    untrained = [cost for cost in _list_untrained(events) if cost.latency_ms >= min_latency_ms]
    sample = charts.downsample(untrained)
    sample_ms, sample_macs = [cost.latency_ms for cost in sample], [cost.macs for cost in sample]
    traces = []
    if sample:
        trace = charts.create_scatter("Only timed", sample_ms, sample_macs, charts.GRAY, size=3)
        traces.append(trace | {"hovertemplate": "%{y:.3s} at %{x:.3g} ms<extra></extra>"})

    notes = ["If multiply-adds determined the latency, all points would lie on one line."]
    trained = [
        NetworkCost(point.latency_ms, point.candidate.macs)
        for point in points
        if point.candidate.latency
    ]
    if inversion := find_largest_inversion([*untrained, *trained]):
        slow, fast = inversion
        x, y = zip(*inversion, strict=True)
        line = charts.create_line("Largest inversion", x, y, charts.PURPLE)
        traces.append(line | {"hoverinfo": "skip"})
        notes.append(
            f"Here a network with {format_short_count(slow.macs)} takes "
            f"{slow.latency_ms / fast.latency_ms:.1f} times as long as one with "
            f"{format_short_count(fast.macs)}."
        )
    notes.append(_describe_unbuilt_markers(points))
    notes.append(charts.describe_downsampling(len(untrained), "untrained networks"))

    macs = [point.candidate.macs for point in points]
    layout = _create_latency_layout([*sample_ms, *(point.latency_ms for point in points)], state)
    layout["yaxis"] = charts.create_auto_scale_axis("Multiply-adds", [*sample_macs, *macs], "~s")
    traces += _create_marker_traces(points, state, macs, ".3s")
    title = "Multiply-adds against latency"
    return Chart("macs", title, charts.join_sentences(*notes), traces, layout)


def find_largest_inversion(costs: Sequence[NetworkCost]) -> tuple[NetworkCost, NetworkCost] | None:
    """Return the (slow, fast) pair with the largest latency ratio where slow.macs <= fast.macs.

    Returns None if that ratio is at most `_MIN_INVERSION_RATIO`.
    """
    by_macs = sorted(costs, key=lambda cost: (cost.macs, -cost.latency_ms))
    pairs = zip(accumulate(by_macs, max), by_macs, strict=True)
    pair = max(pairs, key=lambda pair: pair[0].latency_ms / pair[1].latency_ms, default=None)
    if pair is None or pair[0].latency_ms <= _MIN_INVERSION_RATIO * pair[1].latency_ms:
        return None
    return pair


def _list_untrained(events: Sequence[Event]) -> list[NetworkCost]:
    costs, trained_genotypes = {}, set()
    for event in events:
        if isinstance(event, ProbeEvent) and event.latency:
            costs[event.genotype] = NetworkCost(event.latency.p50, event.macs)
        elif isinstance(event, CandidateEvent):
            trained_genotypes.add(event.genotype)
    return [cost for genotype, cost in costs.items() if genotype not in trained_genotypes]


def _create_panel(
    candidate: Candidate, point: CandidatePoint | None, state: RunState, metric: MetricSpec
) -> JsonObject:
    value = metric.convert_error(candidate.score.error)
    value_text = format(value, metric.number_format)
    training = f"after {format_epoch_count(candidate.score.epochs)}"
    if not candidate.final:
        training = f"an estimate {training}"
    latency_ms = point.latency_ms if point else None
    return {
        "id": candidate.id,
        "title": _format_title(candidate, bool(point and point.is_teacher_contender), state),
        "label": f"{value_text} at {latency_ms:.3g} ms" if latency_ms else value_text,
        "network": candidate.summary,
        "properties": [
            f"{value_text} in validation, {training}",
            _describe_latency(point, state.latency_budget_ms) if point else "not timed",
            format_short_count(candidate.macs),
            f"{candidate.params:,}",
        ],
        "is_final": candidate.final,
        "stages": [
            [
                stage.name,
                stage.layers,
                "x".join(map(str, stage.output_shape)),
                format_short_count(stage.macs),
                round(stage.macs / candidate.macs, 3),
            ]
            for stage in candidate.stages
        ],
        "positions": {"pareto": [latency_ms, value], "macs": [latency_ms, candidate.macs]},
    }


def _format_title(candidate: Candidate, is_teacher_contender: bool, state: RunState) -> str:
    title = f"Candidate {candidate.id}"
    if candidate.id == state.winner_id:
        return f"{title}, the winner"
    if candidate.id == state.teacher_id:
        return f"{title}, the teacher"
    return f"{title}, evaluated as a teacher" if is_teacher_contender else title


def _describe_latency(point: CandidatePoint, budget_ms: float | None) -> str:
    source = "measured" if point.candidate.latency else "an estimate: no engine was built"
    text = f"{point.latency_ms:.3g} ms, {source}"
    return f"{text}, over the budget" if budget_ms and point.latency_ms > budget_ms else text


def _create_marker_traces(
    points: Sequence[CandidatePoint], state: RunState, values: Sequence[float], hover_format: str
) -> list[JsonObject]:
    """Return one trace per category of candidate. `values` are the y coordinates of `points`."""
    is_dense = len(points) > charts.DENSE_POINT_COUNT
    unbuilt_symbol, unbuilt_size = ("circle", 2) if is_dense else ("x-thin-open", 10)
    styles = {
        "Estimate, never built": (charts.GRAY, unbuilt_symbol, unbuilt_size),
        "Estimate": (charts.BLUE, "circle-open", 5 if is_dense else 10),
        "Trained, never built": (charts.GRAY, "x", 10),
        "Fully trained": (charts.BLUE, "diamond", 10),
        "Winner, an estimate": (charts.ORANGE, "star-open", 16),
        "Winner": (charts.ORANGE, "star", 16),
    }
    indices_by_category: dict[str, list[int]] = {category: [] for category in styles}
    for index, point in enumerate(points):
        indices_by_category[_get_category(point.candidate, state)].append(index)

    traces = []
    for category, (color, symbol, size) in styles.items():
        if indices := indices_by_category[category]:
            x = [points[index].latency_ms for index in indices]
            y = [values[index] for index in indices]
            trace = charts.create_scatter(category, x, y, color, symbol=symbol, size=size)
            trace["customdata"] = [points[index].candidate.id for index in indices]
            trace["hovertemplate"] = (
                f"Candidate %{{customdata}}<br>%{{y:{hover_format}}} at %{{x:.3g}} ms<br>"
                f"{category}<extra></extra>"
            )
            traces.append(trace)
    return traces


def _get_category(candidate: Candidate, state: RunState) -> str:
    if candidate.latency is None:
        return "Trained, never built" if candidate.final else "Estimate, never built"
    if candidate.id == state.winner_id:
        return "Winner" if candidate.final else "Winner, an estimate"
    return "Fully trained" if candidate.final else "Estimate"


def _describe_unbuilt_markers(points: Sequence[CandidatePoint]) -> str:
    if all(point.candidate.latency for point in points):
        return ""
    marker = "cross or a small dot" if len(points) > charts.DENSE_POINT_COUNT else "cross"
    return f"A {marker} marks a network that was never built, whose latency is an estimate."


def _create_latency_layout(latencies_ms: list[float], state: RunState) -> JsonObject:
    """Return a layout with the latency on the x axis, and a vertical line at any budget."""
    budget_ms, title = state.latency_budget_ms, "Median latency, ms"
    if not budget_ms:
        return {"showlegend": True, "xaxis": charts.create_auto_scale_axis(title, latencies_ms)}
    x_axis = charts.create_auto_scale_axis(title, [*latencies_ms, budget_ms])
    # With no margin the line looks like the plot's border. On a log axis, this option would
    # truncate the range.
    if x_axis["type"] == "linear":
        margin_ms = 0.05 * max(budget_ms - min(latencies_ms), 0)
        x_axis["autorangeoptions"] = {"include": budget_ms + margin_ms}
    budget_line = {
        "type": "line",
        "x0": budget_ms,
        "x1": budget_ms,
        "y0": 0,
        "y1": 1,
        "yref": "paper",
        "name": f"Budget, {budget_ms:.3g} ms",
        "showlegend": True,
        "line": {"color": charts.BLACK, "width": 1.5, "dash": "dash"},
    }
    return {"showlegend": True, "xaxis": x_axis, "shapes": [budget_line]}
