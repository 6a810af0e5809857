"""Builds Plotly figures as plain JSON: Plotly's classes take seconds to validate a large run."""

import html
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

from edgenas.core.evaluation import MetricSpec
from edgenas.core.records import JsonObject

ItemT = TypeVar("ItemT")

# Based on Okabe and Ito's palette. A shape, dash or label always repeats what a color encodes.
BLUE, ORANGE, GREEN, PURPLE, SKY_BLUE = "#0072b2", "#d55e00", "#00845f", "#b0508a", "#56a9dc"
BLACK, GRAY, LIGHT_GRAY = "#1b2430", "#6b7685", "#e3e7ec"
MAX_POINTS = 2000
DENSE_POINT_COUNT = 300
"""A scatter trace with more points is drawn as one SVG path."""
_LOG_SCALE_RATIO = 8
_DECADE_TICKS_RATIO = 300


class Chart(NamedTuple):
    """A Plotly figure with its element ID, heading and legend text."""

    id: str
    title: str
    note: str
    data: list[JsonObject]
    layout: JsonObject


_AXIS_STYLE = {
    "gridcolor": LIGHT_GRAY,
    "linecolor": GRAY,
    "zeroline": False,
    "automargin": True,
    "ticklabelstandoff": 5,
    "tickfont": {"size": 12},
}
LAYOUT_TEMPLATE: JsonObject = {
    "font": {"family": "system-ui, sans-serif", "size": 13, "color": BLACK},
    "margin": {"l": 8, "r": 8, "t": 8, "b": 8},
    "paper_bgcolor": "white",
    "plot_bgcolor": "white",
    "hovermode": "closest",
    "hoverlabel": {"bgcolor": "white", "bordercolor": GRAY, "font": {"color": BLACK}},
    "legend": {
        "orientation": "h",
        "x": 0,
        "y": 1.02,
        "yanchor": "bottom",
        "font": {"size": 12},
        "traceorder": "normal",
    },
    "xaxis": _AXIS_STYLE,
    "yaxis": _AXIS_STYLE,
}


def create_axis(title: str, **properties: Any) -> JsonObject:
    return {"title": {"text": title, "standoff": 10, "font": {"size": 12}}, **properties}


def create_metric_axis(metric: MetricSpec, **properties: Any) -> JsonObject:
    """Return an axis for the validation metric, clipped to the metric's possible values."""
    return create_axis(
        f"Validation {metric.label}",
        tickformat="~%" if metric.number_format.endswith("%") else "~g",
        autorangeoptions={"clipmin": 0, "clipmax": metric.max_value},
        **properties,
    )


def create_auto_scale_axis(
    title: str, values: Sequence[float], tickformat: str = "~g"
) -> JsonObject:
    """Return a logarithmic axis if `values` span a wide range, and otherwise a linear one."""
    if values and max(values) > _LOG_SCALE_RATIO * min(values) > 0:
        steps = (1,) if max(values) > _DECADE_TICKS_RATIO * min(values) else (1, 2, 5)
        ticks = [step * 10.0**power for power in range(-4, 13) for step in steps]
        title = f"{title} (log scale)"
        return create_axis(title, type="log", tickvals=ticks, tickformat=tickformat)
    return create_axis(title, type="linear", tickformat=tickformat)


def create_line(
    name: str, x: Sequence[Any], y: Sequence[Any], color: str, **line_style: Any
) -> JsonObject:
    """Return a line trace. A single point is drawn as a marker."""
    return {
        "name": name,
        "x": list(x),
        "y": list(y),
        "mode": "lines" if len(x) > 1 else "markers",
        "marker": {"color": color},
        "line": {"color": color, "width": 2, **line_style},
        "cliponaxis": False,
    }


def create_scatter(
    name: str, x: Sequence[Any], y: Sequence[Any], color: str, **marker_style: Any
) -> JsonObject:
    """Return a trace of markers."""
    marker = {"color": color, "size": 9, "line": {"width": 1.5, "color": color}, **marker_style}
    if len(x) > DENSE_POINT_COUNT and marker.get("symbol", "circle").startswith("circle"):
        marker["maxdisplayed"] = 1  # charts.js draws all the markers as one path
    overrides = {"mode": "markers", "marker": marker, "legendgroup": name}
    return create_line(name, x, y, color) | overrides


def escape_label(text: str) -> str:
    """Escape `text`, because Plotly interprets tags and links in every label."""
    return html.escape(text, quote=False)


def downsample(items: Sequence[ItemT], max_count: int = MAX_POINTS) -> list[ItemT]:
    """Return at most `max_count` evenly spaced items, including the first and the last."""
    if len(items) <= max_count:
        return list(items)
    return [items[index * (len(items) - 1) // (max_count - 1)] for index in range(max_count)]


def describe_downsampling(count: int, plural_noun: str) -> str:
    """Return a sentence if `downsample` drops any of `count` items, and otherwise ""."""
    return f"{MAX_POINTS:,} of the {count:,} {plural_noun} are drawn." if count > MAX_POINTS else ""


def join_sentences(*sentences: str) -> str:
    """Join the non-empty `sentences` with spaces."""
    return " ".join(filter(None, sentences))
