"""The replay of a supernet search: one frame for each epoch, and a timeline chart."""

from collections.abc import Sequence
from itertools import chain, count

from edgenas.core.evaluation import MetricSpec
from edgenas.core.formatting import capitalize_label, format_count
from edgenas.core.records import Candidate, JsonObject
from edgenas.report.html import charts
from edgenas.report.html.charts import Chart
from edgenas.runs.events import SupernetEpochEvent, SupernetEvent, SupernetSearchedEvent
from edgenas.spaces.darts.cells import EDGES_PER_NODE, INPUT_STATES, Wiring, create_shared_plans

_ALGORITHM_NAMES = {"darts": "DARTS", "pdarts": "P-DARTS", "xnas": "XNAS", "ecopronas": "ECoProNAS"}
_COMPLETE_STEP_FRACTION = 0.99
_PHASE_STYLES = {
    "warm-up": (charts.SKY_BLUE, "/"),
    "architecture": (charts.BLACK, ""),
    "recovery": ("#c9d0d9", ""),
    "refinement": (charts.GREEN, "x"),
    "sampling": (charts.PURPLE, "."),
}
_OP_COLORS = [
    "#c9d0d9", charts.GREEN, "#7cc9a8", charts.BLACK,
    charts.BLUE, "#7fc0e8", charts.ORANGE, "#f0b429",
]  # fmt: skip


def build_replay(
    supernet: SupernetEvent,
    epochs: Sequence[SupernetEpochEvent],
    winner: Candidate | None,
    metric: MetricSpec,
) -> JsonObject:
    """Return the data that replay.js animates. The last frame shows `winner`, if there is one."""
    frames = [_create_epoch_frame(epoch, metric) for epoch in epochs]
    if winner:
        frames.append(_create_winner_frame(winner, supernet, epochs[-1]))
    return {
        "algorithm": _ALGORITHM_NAMES[supernet.protocol["algorithm"]],
        "ops": supernet.ops,
        "colors": _OP_COLORS,
        "edges": supernet.edges,
        "frames": frames,
    }


def build_timeline_chart(
    epochs: Sequence[SupernetEpochEvent], result: SupernetSearchedEvent | None, metric: MetricSpec
) -> Chart:
    """Plot the supernet's losses and metric by epoch, above a strip that shows the phases."""
    x = [epoch.epoch for epoch in epochs]
    train_losses = [epoch.train_loss for epoch in epochs]
    val_losses = [epoch.val_loss for epoch in epochs]
    values = [epoch.task_fields[metric.validation_key] for epoch in epochs]
    metric_name = capitalize_label(metric.label)
    traces = [
        charts.create_line("Training loss", x, train_losses, charts.BLUE, dash="dot"),
        charts.create_line("Validation loss", x, val_losses, charts.BLUE, dash="dash"),
        charts.create_line(metric_name, x, values, charts.ORANGE) | {"yaxis": "y2"},
        *_create_phase_traces(epochs),
    ]
    note = (
        f"The losses use the left axis, and {metric.label} the right. The strip shows the phases."
    )
    if result and result.step_fraction < _COMPLETE_STEP_FRACTION:
        note += (
            f" The time limit allowed {100 * result.step_fraction:.2g}% of the supernet's steps, "
            "so epochs were shortened or skipped."
        )
    x_range = [x[0] - 0.5, x[-1] + 0.5]
    x_axis = charts.create_axis("Epoch", range=x_range, anchor="y3", tickformat="d")
    if x[-1] < 8:
        x_axis["dtick"] = 1
    layout = {
        "xaxis": x_axis,
        "yaxis": charts.create_axis("Loss", domain=[0.12, 1]),
        "yaxis2": charts.create_metric_axis(
            metric, overlaying="y", side="right", showgrid=False, tickmode="auto"
        ),
        "yaxis3": {"domain": [0, 0.08], "visible": False, "range": [0, 1]},
        "barmode": "overlay",
        "hovermode": "x unified",
    }
    return Chart("timeline", f"The supernet's loss and {metric.label}", note, traces, layout)


def _create_epoch_frame(epoch: SupernetEpochEvent, metric: MetricSpec) -> JsonObject:
    value = format(epoch.task_fields[metric.validation_key], metric.number_format)
    description = (
        f"{format_count(len(epoch.cells), 'cell')}, {format_count(epoch.params, 'parameter')}, "
        f"{value} validation {metric.label}."
    )
    changes = []
    if epoch.pruned:
        changes.append(f"{format_count(len(epoch.pruned), 'op')} pruned")
    if epoch.grown:
        changes.append(f"{format_count(len(epoch.grown), 'cell')} added")
    if changes:
        description += f" Then {' and '.join(changes)}."
    return {
        "epoch": epoch.epoch,
        "cells": epoch.cells,
        "mixtures": epoch.mixtures,
        "title": f"Epoch {epoch.epoch}: {epoch.phase}",
        "description": description,
    }


def _create_winner_frame(
    winner: Candidate, supernet: SupernetEvent, last_epoch: SupernetEpochEvent
) -> JsonObject:
    """Return a frame in which the winner's cells reuse the IDs of the supernet's last cells."""
    cells = winner.architecture["cells"]
    if isinstance(cells, int):
        normal, reduce = (Wiring(**winner.architecture[kind]) for kind in ("normal", "reduce"))
        cells = list(map(dict, create_shared_plans(normal, reduce, cells)))
    cell_ids = chain((cell["id"] for cell in last_epoch.cells), count(-1, -1))
    return {
        "epoch": last_epoch.epoch,
        "cells": [
            {"id": next(cell_ids), "table": index, "reduces": cell["reduces"]}
            for index, cell in enumerate(cells)
        ],
        "mixtures": [_convert_to_mixture(cell, supernet) for cell in cells],
        "title": "The winner",
        "description": f"{format_count(len(cells), 'cell')}, in which each node keeps two ops.",
    }


def _convert_to_mixture(cell: JsonObject, supernet: SupernetEvent) -> list[list[int | None]]:
    """Return weights by edge and op: 1 for each op of `cell`, and None (pruned) for the others."""
    selected = {
        (INPUT_STATES + index // EDGES_PER_NODE, source, op)
        for index, (op, source) in enumerate(cell["edges"])
    }
    return [
        [1 if (node, source, op) in selected else None for op in supernet.ops]
        for node, source in supernet.edges
    ]


def _create_phase_traces(epochs: Sequence[SupernetEpochEvent]) -> list[JsonObject]:
    traces = []
    for phase, (color, shape) in _PHASE_STYLES.items():
        if x := [epoch.epoch for epoch in epochs if epoch.phase == phase]:
            marker = {"color": color, "pattern": {"shape": shape, "size": 6}, "line": {"width": 0}}
            bars = {"type": "bar", "name": phase.capitalize(), "x": x, "y": [1] * len(x)}
            traces.append(bars | {"width": 1, "yaxis": "y3", "marker": marker, "hoverinfo": "none"})
    return traces
