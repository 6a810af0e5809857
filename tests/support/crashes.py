"""Simulated crashes, and comparing a resumed run with an uninterrupted one."""

import contextlib
import random

import pytest

import edgenas
from edgenas.runs.event_log import EventLog
from tests.support.runs import read_events

_ATTEMPT_DEPENDENT_KINDS = ("resume", "stopped", "plan", "checkpoint")
_TIMING_FIELDS = ("elapsed_s", "cost_s", "seconds_per_image", "memory")


class SimulatedKill(BaseException):
    pass


@contextlib.contextmanager
def simulate_crash(should_crash, error=SimulatedKill):
    """Raise `error` at the first event whose JSON form `should_crash` accepts.

    Neither that event nor any later one reaches the log.
    """
    original_append, has_crashed = EventLog.append, False

    def append(log, event):
        nonlocal has_crashed
        if has_crashed:
            raise OSError
        if has_crashed := should_crash(event.to_json()):
            raise error
        return original_append(log, event)

    with pytest.MonkeyPatch.context() as patch, contextlib.suppress(SimulatedKill):
        patch.setattr(EventLog, "append", append)
        yield


def match_event(kind, **fields):
    return lambda event: event.items() >= {"event": kind, **fields}.items()


def run_with_repeated_crashes(event_counts, **options):
    """Crash each attempt after one of `event_counts` events. Returns the run and the attempts."""
    rng, run, attempt_count = random.Random(0), None, 0
    while run is None:
        countdown = iter(range(rng.choice(event_counts), -1, -1))
        with simulate_crash(lambda event, countdown=countdown: next(countdown) == 0):
            run = edgenas.search(resume=attempt_count > 0, **options)
        attempt_count += 1
    return run, attempt_count


def get_deterministic_events(run):
    """Return the events after `start`, without what depends on timing or on crashes."""
    return [
        {name: value for name, value in event.items() if name not in _TIMING_FIELDS}
        for event in read_events(run)[1:]
        if event["event"] not in _ATTEMPT_DEPENDENT_KINDS
    ]
