"""The live display on stderr: the stage, the remaining time and the best candidate so far."""

import math
import time
from collections.abc import Callable

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from edgenas.core.evaluation import MetricSpec
from edgenas.core.progress import ProgressReporter, print_warning
from edgenas.core.records import Candidate
from edgenas.report.formatting import describe_plan_change
from edgenas.report.summary import summarize_plan
from edgenas.runner.text import escape_unprintable
from edgenas.runs.events import (
    CandidateEvent,
    EpochEvent,
    Event,
    PlanEvent,
    PromotionEvent,
    SupernetEpochEvent,
    WinnerEvent,
)
from edgenas.runs.state import RunState
from edgenas.tasks import registry

_REDRAW_INTERVAL_S = 0.25
_LOG_INTERVAL_S = 5.0


class ConsoleProgress(ProgressReporter):
    """Redraws in place on a terminal, and otherwise logs a line periodically.

    The display has no refresh thread, because a thread would disturb latency measurements.
    """

    def __init__(
        self, get_remaining_s: Callable[[], float] = lambda: math.inf, *, quiet: bool
    ) -> None:
        self._get_remaining_s = get_remaining_s
        self._quiet = quiet
        console = Console(stderr=True)
        self._live = None
        if console.is_interactive and not quiet:
            self._live = Live(console=console, auto_refresh=False, transient=True)
        self._metric: MetricSpec | None = None
        self._stage = self._count_text = self._result_text = ""
        self._fraction = 0.0
        self._last_draw_s = time.monotonic()

    def __enter__(self) -> "ConsoleProgress":
        if self._live:
            self._live.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if self._live:
            self._live.stop()

    def start_stage(self, name: str) -> None:
        stage = escape_unprintable(name)
        is_new_stage = stage != self._stage
        self._stage, self._fraction, self._count_text = stage, 0.0, ""
        self._draw(force=is_new_stage)

    def set_progress(self, fraction: float) -> None:
        self._fraction = fraction
        self._draw()

    def refresh(self) -> None:
        self._draw()

    def show_info(self, text: str) -> None:
        if not self._quiet:
            print_warning(text)

    def show_event(self, event: Event, state: RunState) -> None:
        """Update the display for `event`, which has already been applied to `state`."""
        if self._quiet:
            return
        if isinstance(event, PlanEvent) and event.reason != "start":
            self.show_info(f"Switched to {describe_plan_change(summarize_plan(event))}.")
        if self._metric is None and state.start:
            self._metric = registry.load_spec(state.start).primary_metric
        if self._metric:
            self._update_results(event, state, self._metric)
        self._draw()

    def _update_results(self, event: Event, state: RunState, metric: MetricSpec) -> None:
        match event:
            case CandidateEvent() | PromotionEvent():
                best = min(state.candidates.values(), key=lambda candidate: candidate.score.error)
                self._count_text = f"{len(state.candidates)} trained, {state.probe_count} timed"
                self._result_text = f"best {_describe_candidate(best, metric)}"
            case WinnerEvent():
                winner = state.get_candidate(event.id)
                self._result_text = f"winner's {_describe_candidate(winner, metric)}"
            case EpochEvent() | SupernetEpochEvent():
                prefix = "supernet's " if isinstance(event, SupernetEpochEvent) else ""
                value = format(event.task_fields[metric.validation_key], metric.number_format)
                self._count_text = f"epoch {event.epoch:.0f}"
                self._result_text = f"{prefix}validation {metric.label} {value}"

    def _draw(self, *, force: bool = False) -> None:
        interval_s = _REDRAW_INTERVAL_S if self._live else _LOG_INTERVAL_S
        if self._quiet or not (force or time.monotonic() - self._last_draw_s >= interval_s):
            return
        self._last_draw_s = time.monotonic()
        time_text = _format_remaining_time(self._get_remaining_s())
        if self._live:
            line = Table.grid(padding=(0, 2))
            bar = ProgressBar(total=1, completed=self._fraction, width=16)
            line.add_row(Text(self._stage, "bold"), bar, time_text, self._count_text)
            self._live.update(Group(line, Text(self._result_text)), refresh=True)
        else:
            progress_text = self._count_text or (f"{self._fraction:.0%}" if self._fraction else "")
            fields = [self._stage, time_text, progress_text, self._result_text]
            print_warning(" | ".join(filter(None, fields)))


def _format_remaining_time(remaining_s: float) -> str:
    remaining_s = max(remaining_s, 0)
    if not math.isfinite(remaining_s):
        return ""
    minutes, seconds = divmod(round(remaining_s), 60)
    return f"{minutes}:{seconds:02} left"


def _describe_candidate(candidate: Candidate, metric: MetricSpec) -> str:
    latency = f"at {candidate.latency.p50:.3g} ms" if candidate.latency else "(not timed)"
    value = metric.format_error(candidate.score.error)
    return f"{metric.label} {value} {latency}: {candidate.summary}"
