"""The CA-NAS section: the hypervolume, the latency model and the belief space over time."""

from collections.abc import Sequence

import moocore
import numpy as np

from edgenas.core.records import JsonObject
from edgenas.core.sections import Section
from edgenas.report.html import charts
from edgenas.report.html.candidates import CandidatePoint
from edgenas.report.html.charts import Chart
from edgenas.runs.events import BeliefsEvent, DerivedEvent, Event, FinalistEvent, ProbeEvent

_MIN_SNAPSHOTS = 3
_MAX_SNAPSHOTS = 200
_HYPERVOLUME_REFERENCE = 1.1
_SOURCE_STYLES = [
    (charts.BLUE, ""), (charts.ORANGE, "/"), (charts.GREEN, "."), (charts.PURPLE, "\\"),
    (charts.GRAY, "x"),
]  # fmt: skip


def build_belief_charts(
    snapshots: Sequence[BeliefsEvent], points: Sequence[CandidatePoint], budget_ms: float | None
) -> list[Chart]:
    """Return the hypervolume, proposal, gene and objective charts; none for too few snapshots."""
    if len(snapshots) < _MIN_SNAPSHOTS:
        return []
    snapshots = charts.downsample(snapshots, _MAX_SNAPSHOTS)
    counts = [snapshot.candidates for snapshot in snapshots]
    x_axis = charts.create_axis("Networks trained", tickformat=",d")
    if counts[-1] < 8:
        x_axis["dtick"] = 1
    return [
        chart._replace(layout=chart.layout | {"xaxis": x_axis | chart.layout.get("xaxis", {})})
        for chart in (
            _build_hypervolume_chart(points[: counts[-1]], budget_ms),
            _build_proposal_chart(snapshots, counts),
            _build_gene_norm_chart(snapshots, counts),
            _build_objective_norm_chart(snapshots, counts),
        )
    ]


def build_source_section(snapshot: BeliefsEvent) -> Section:
    """Return each knowledge source's offspring, successes and fraction of the proposals."""
    rows = [
        (
            source.capitalize(),
            f"{counts['children']:,}",
            f"{counts['successes']:,}",
            f"{snapshot.shares[source]:.0%}",
        )
        for source, counts in snapshot.tallies.items()
    ]
    note = (
        "A success is an offspring that joined the front. The initial population is sampled from "
        "the space's prior, and counts for no source."
    )
    header = ("Source", "Trained", "Successes", "Proposals")
    return Section("Successes by knowledge source", rows, header, note)


def compute_hypervolumes(points: Sequence[CandidatePoint], budget_ms: float | None) -> list[float]:
    """Return the hypervolume after each point, as a fraction of the reference box.

    Both objectives are scaled to the bounding box of the points that are within `budget_ms`.
    """
    objectives = np.array([(point.first_error, np.log(point.latency_ms)) for point in points])
    feasible_mask = np.array([point.latency_ms <= (budget_ms or np.inf) for point in points])
    if not feasible_mask.any():
        return [0.0] * len(points)
    feasible = objectives[feasible_mask]
    objectives = (objectives - feasible.min(axis=0)) / np.maximum(np.ptp(feasible, axis=0), 1e-12)
    reference = [_HYPERVOLUME_REFERENCE] * 2
    front, volume, volumes = np.empty((0, 2)), 0.0, []
    for row, is_feasible in zip(objectives, feasible_mask, strict=True):
        if is_feasible and not (front <= row).all(axis=1).any():
            front = moocore.filter_dominated(np.vstack([front, row]))
            volume = moocore.hypervolume(front, ref=reference) / _HYPERVOLUME_REFERENCE**2
        volumes.append(round(volume, 4))
    return volumes


def build_prediction_chart(events: Sequence[Event]) -> Chart | None:
    """Plot predicted against measured latency. Returns None if no measurement had a prediction."""
    pairs = [
        (event.latency.p50, event.predicted_ms)
        for event in events
        if isinstance(event, (ProbeEvent, FinalistEvent, DerivedEvent))
        and event.latency
        and event.predicted_ms
    ]
    if not pairs:
        return None
    measured_ms, predicted_ms = zip(*charts.downsample(pairs), strict=True)
    low_ms, high_ms = 0.9 * min(measured_ms), 1.1 * max(measured_ms)
    band = charts.create_line(
        "Within 10%",
        [low_ms, high_ms, high_ms, low_ms],
        [1.1 * low_ms, 1.1 * high_ms, 0.9 * high_ms, 0.9 * low_ms],
        charts.LIGHT_GRAY,
        width=0,
    )
    band |= {"fill": "toself", "fillcolor": f"{charts.GRAY}30", "hoverinfo": "skip"}
    markers = charts.create_scatter("Network", measured_ms, predicted_ms, charts.BLUE, size=4)
    markers["hovertemplate"] = "%{y:.3g} ms predicted<br>%{x:.3g} ms measured<extra></extra>"
    return Chart(
        "prediction",
        "Predicted against measured latency",
        charts.join_sentences(
            "Each prediction was made before its measurement.",
            charts.describe_downsampling(len(pairs), "measurements"),
        ),
        [band, markers],
        {
            "xaxis": charts.create_auto_scale_axis("Measured, ms", [low_ms, high_ms]),
            "yaxis": charts.create_auto_scale_axis("Predicted, ms", [low_ms, high_ms]),
        },
    )


def _build_hypervolume_chart(points: Sequence[CandidatePoint], budget_ms: float | None) -> Chart:
    volumes = compute_hypervolumes(points, budget_ms)
    counts = range(1, len(volumes) + 1)
    trace = charts.create_line("Hypervolume", counts, volumes, charts.BLUE, shape="hv")
    note = (
        "The fraction that the front dominates of the bounding box of the candidates within the "
        "budget. The objectives are the error after the first training, and log latency."
    )
    if any(point.candidate.latency is None for point in points):
        note += " This is an estimate, because some latencies are predicted."
    y_axis = charts.create_axis("Dominated fraction", tickformat=".0%", rangemode="tozero")
    return Chart("hypervolume", "Hypervolume", note, [trace], {"yaxis": y_axis})


def _build_proposal_chart(snapshots: Sequence[BeliefsEvent], counts: list[int]) -> Chart:
    traces = []
    for source, (color, shape) in zip(snapshots[0].shares, _SOURCE_STYLES, strict=True):
        fractions = [snapshot.shares[source] for snapshot in snapshots]
        name = charts.escape_label(source.capitalize())
        pattern = {"shape": shape, "fgcolor": color, "bgcolor": f"{color}40", "solidity": 0.15}
        fill = {"stackgroup": "all", "fillcolor": f"{color}70", "fillpattern": pattern}
        traces.append(charts.create_line(name, counts, fractions, color, width=1) | fill)
    y_axis = charts.create_axis("Fraction", tickformat=".0%", range=[0, 1])
    return Chart(
        "proposals",
        "Proposals by knowledge source",
        "Half are divided equally between the sources, and half by recent successes.",
        traces,
        {"yaxis": y_axis, "hovermode": "x unified"},
    )


def _build_gene_norm_chart(snapshots: Sequence[BeliefsEvent], counts: list[int]) -> Chart:
    genes = [gene for gene, weights in snapshots[0].norms.items() if len(weights) > 1]
    heatmap = {
        "type": "heatmap",
        "x": counts,
        "y": [charts.escape_label(gene) for gene in genes],
        "z": [[max(snapshot.norms[gene]) for snapshot in snapshots] for gene in genes],
        "zmin": 0,
        "zmax": 1,
        "colorscale": [[0, "white"], [0.5, "#bcdcf0"], [1, "#00456e"]],
        "colorbar": {"thickness": 10, "tickformat": ".0%", "outlinewidth": 0},
        "hovertemplate": "%{y}: %{z:.0%} after %{x}<extra></extra>",
    }
    y_axis = {"type": "category", "autorange": "reversed", "tickfont": {"size": 10}, "ticks": ""}
    return Chart(
        "norms",
        "Normative knowledge: genes",
        "The weight of each gene's most probable value. Darker means a narrower distribution.",
        [heatmap],
        {"yaxis": y_axis},
    )


def _build_objective_norm_chart(snapshots: Sequence[BeliefsEvent], counts: list[int]) -> Chart:
    errors = [snapshot.error_interval for snapshot in snapshots]
    latencies_ms = [snapshot.latency_interval_ms for snapshot in snapshots]
    return Chart(
        "intervals",
        "Normative knowledge: objectives",
        "The intervals that scale the two objectives. They span the front, up to the search's "
        "maximum latency.",
        _create_band("error", counts, errors, charts.BLUE, "y")
        + _create_band("latency", counts, latencies_ms, charts.GREEN, "y2"),
        {
            "showlegend": False,
            "xaxis": {"anchor": "y2"},
            "yaxis": charts.create_axis("Error", tickformat="~%", domain=[0.54, 1]),
            "yaxis2": charts.create_axis("Latency, ms", domain=[0, 0.46]),
        },
    )


def _create_band(
    name: str, counts: list[int], intervals: list[list[float]], color: str, y_axis: str
) -> list[JsonObject]:
    """Return the lower and upper bounds of `intervals` as two lines, filled between."""
    lower, upper = (
        charts.create_line(f"{bound} {name}", counts, y, color, shape="hv", width=1.5)
        | {"yaxis": y_axis}
        for bound, y in zip(("Minimum", "Maximum"), zip(*intervals, strict=True), strict=True)
    )
    return [lower, upper | {"fill": "tonexty", "fillcolor": f"{color}30"}]
