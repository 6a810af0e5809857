"""Assembles the sections, scripts and styles into one self-contained HTML file."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from importlib.resources import files
from pathlib import Path
from typing import TypeVar

import jinja2
from markupsafe import Markup

from edgenas import __version__
from edgenas.core.formatting import capitalize_label
from edgenas.core.records import Candidate, JsonObject
from edgenas.core.sections import Matrix, Section, Tile
from edgenas.report.export_tables import build_export_sections
from edgenas.report.formatting import list_next_commands
from edgenas.report.html import beliefs, candidates, memory, models, overview, replay
from edgenas.report.html.charts import LAYOUT_TEMPLATE, Chart
from edgenas.report.run_tables import (
    build_front_section,
    build_memory_section,
    build_search_section,
)
from edgenas.report.summary import summarize_memory, summarize_run
from edgenas.runner.text import escape_unprintable
from edgenas.runs.events import (
    BeliefsEvent,
    Event,
    SupernetEpochEvent,
    SupernetEvent,
    SupernetSearchedEvent,
)
from edgenas.runs.state import RunState
from edgenas.tasks import registry
from edgenas.tasks.reporter import TaskReporter

EventT = TypeVar("EventT", bound=Event)


@dataclass
class _Results:
    """The parts of the page that depend on the task. The defaults are for a run with no `start`."""

    metric_name: str = ""
    winner: Candidate | None = None
    tiles: list[Tile] = field(default_factory=list)
    conditions: str = ""
    panels: list[JsonObject] = field(default_factory=list)
    scatter_charts: list[Chart] = field(default_factory=list)
    front: Section | None = None
    front_ids: list[int] = field(default_factory=list)
    search: Section | None = None
    belief_charts: list[Chart] = field(default_factory=list)
    sources: Section | None = None
    prediction_chart: Chart | None = None
    replay: JsonObject | None = None
    timeline_chart: Chart | None = None
    model_views: list[models.ModelView] = field(default_factory=list)
    export_sections: list[Section | Matrix] = field(default_factory=list)


def render_html(
    events: Sequence[Event], name: str, run_directory: Path | None, origin: str = ""
) -> bytes:
    """Return the page for `events` in UTF-8, with `name` and `origin` in its header.

    With no `run_directory`, the page shows no commands.
    """
    state, results = RunState.from_events(events), _Results()
    if state.start:
        reporter = registry.create_reporter(registry.load_spec(state.start))
        results.metric_name = capitalize_label(reporter.metric.label)
        results.winner = None if state.winner_id is None else state.get_candidate()
        _add_models(results, events, state, reporter)
        _add_search(results, events, state, reporter)
        _add_replay(results, events, reporter)

    unfinished = overview.find_unfinished_command(events, state)
    commands = None
    if run_directory:
        commands = list_next_commands(
            run_directory, state, unfinished.command if unfinished else None
        )
    memory_summary = summarize_memory(state)
    plotly_script = (files("plotly") / "package_data" / "plotly.min.js").read_text("utf-8")
    template = _create_environment().get_template("page.html")
    page = template.render(
        name=name,
        origin=origin,
        version=__version__,
        layout_template=LAYOUT_TEMPLATE,
        plotly_script=Markup(plotly_script),
        is_search=state.is_search,
        unfinished=unfinished,
        commands=commands,
        memory_chart=memory.build_memory_chart(events),
        memory_section=build_memory_section(memory_summary) if memory_summary else None,
        **vars(results),
    )
    return page.encode()


def _create_environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__name__, "assets"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: escape_unprintable(value) if type(value) is str else value,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    environment.tests["matrix"] = lambda value: isinstance(value, Matrix)
    return environment


def _add_models(
    results: _Results, events: Sequence[Event], state: RunState, reporter: TaskReporter
) -> None:
    histories = models.collect_histories(events, reporter.metric.validation_key)
    winner_report = overview.select_winner_export(state, histories)
    results.conditions = overview.describe_conditions(state, winner_report)
    if results.winner:
        results.tiles = overview.build_tiles(state, winner_report, reporter)
    results.model_views = [
        models.build_model_view(model_id, histories[model_id], state, reporter)
        for model_id in sorted(histories, key=lambda model_id: model_id != state.winner_id)
    ]
    if report := models.find_latest_export(events, histories):
        results.export_sections = build_export_sections(report, reporter)


def _add_search(
    results: _Results, events: Sequence[Event], state: RunState, reporter: TaskReporter
) -> None:
    summary, points = summarize_run(state), candidates.list_points(events, state)
    results.panels = candidates.list_panels(points, state, reporter.metric)
    results.search = build_search_section(summary, reporter.metric)
    results.front_ids = [member["candidate"] for member in summary["front"]]
    if len(points) > 1:
        results.front = build_front_section(summary, reporter)
        results.scatter_charts = [
            candidates.build_pareto_chart(points, state, reporter.metric),
            candidates.build_macs_chart(points, events, state),
        ]
    if snapshots := _filter_events(events, BeliefsEvent):
        budget_ms = state.latency_budget_ms
        results.belief_charts = beliefs.build_belief_charts(snapshots, points, budget_ms)
        results.sources = beliefs.build_source_section(snapshots[-1])
        results.prediction_chart = beliefs.build_prediction_chart(events)


def _add_replay(results: _Results, events: Sequence[Event], reporter: TaskReporter) -> None:
    supernets = _filter_events(events, SupernetEvent)
    if supernets and (epochs := _filter_events(events, SupernetEpochEvent)):
        result = next(iter(_filter_events(events, SupernetSearchedEvent)), None)
        results.replay = replay.build_replay(supernets[0], epochs, results.winner, reporter.metric)
        results.timeline_chart = replay.build_timeline_chart(epochs, result, reporter.metric)


def _filter_events(events: Sequence[Event], event_type: type[EventT]) -> list[EventT]:
    return [event for event in events if isinstance(event, event_type)]
