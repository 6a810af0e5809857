"""The top of the page: the winner's headline values, and the state of an unfinished command."""

from collections.abc import Sequence
from typing import NamedTuple

from edgenas.core.formatting import format_short_count
from edgenas.core.records import Candidate, JsonObject
from edgenas.core.sections import Tile
from edgenas.core.summary import get_percentiles
from edgenas.report.formatting import format_conditions
from edgenas.report.html.models import ModelHistory
from edgenas.runs.events import FIRST_COMMAND, Event, StageEvent, StoppedEvent
from edgenas.runs.state import RunState
from edgenas.tasks.reporter import TaskReporter


class UnfinishedCommand(NamedTuple):
    """A search or training that is still running, was stopped or was killed."""

    command: int
    is_search: bool
    is_stopped: bool
    stage: str


def find_unfinished_command(events: Sequence[Event], state: RunState) -> UnfinishedCommand | None:
    """Return the search if it is unfinished, or else the last command if that is."""
    command = FIRST_COMMAND
    if not state.is_search_unfinished:
        command = max(event.command or FIRST_COMMAND for event in events)
    if command in state.finished_commands:
        return None
    own_events = [event for event in events if event.command == command]
    stages = (event.name for event in reversed(own_events) if isinstance(event, StageEvent))
    return UnfinishedCommand(
        command=command,
        is_search=state.is_search_unfinished,
        is_stopped=bool(own_events) and isinstance(own_events[-1], StoppedEvent),
        stage=next(stages, "Starting"),
    )


def select_winner_export(state: RunState, histories: dict[int, ModelHistory]) -> JsonObject | None:
    """Return the export that the tiles show.

    For a timed winner it must have the run's precision, so that its latency is comparable.
    """
    if state.winner_id is None or state.winner_id not in histories or state.conditions is None:
        return None
    precision = state.conditions.precision if state.get_candidate().latency else None
    return histories[state.winner_id].get_latest_export(precision)


def describe_conditions(state: RunState, report: JsonObject | None) -> str:
    """Return the conditions of the page's headline latency, or "" if the run times nothing."""
    is_timed = state.is_search or any(candidate.latency for candidate in state.candidates.values())
    if is_timed and state.conditions:
        return str(state.conditions)
    return format_conditions(report) if report else ""


def build_tiles(state: RunState, report: JsonObject | None, reporter: TaskReporter) -> list[Tile]:
    """Return the winner's metrics, its latency if it has one, and its size."""
    winner = state.get_candidate()
    tiles = reporter.build_metric_tiles(winner, state.validation_details[winner.id], report)
    if latency_tile := _build_latency_tile(winner, state, report, reporter.prediction_unit):
        tiles.append(latency_tile)
    return [
        *tiles,
        reporter.build_macs_tile(winner, report),
        Tile("Parameters", format_short_count(winner.params), f"{winner.params:,} in total"),
    ]


def _build_latency_tile(
    winner: Candidate, state: RunState, report: JsonObject | None, prediction_unit: str
) -> Tile | None:
    run_runtime = state.conditions.runtime if state.conditions else None
    if report and (report["runtime"] == run_runtime or winner.latency is None):
        name, latency_ms = "Median latency, as exported", report["latency_ms"]
    elif winner.latency:
        name, latency_ms = "Median latency", get_percentiles(winner.latency)
    else:
        return None
    value, p99 = f"{latency_ms['p50']:.3g} ms", f"p99 is {latency_ms['p99']:.3g} ms"
    budget_ms = state.latency_budget_ms
    if not budget_ms:
        return Tile(name, value, f"Per {prediction_unit}, with no budget; {p99}")
    fraction = latency_ms["p50"] / budget_ms
    note = f"Per {prediction_unit}: {fraction:.0%} of the {budget_ms:.3g} ms budget; {p99}"
    return Tile(name, value, note, bar_fraction=fraction)
