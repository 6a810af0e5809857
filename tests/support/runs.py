"""Settings for short runs, and access to their events as they are stored."""

import json
from pathlib import Path

QUICK_SEARCH = {"profile": "cpu", "evaluations": 3, "epochs": 2, "final_epochs": 4, "quiet": True}


def read_events(run, *kinds):
    """Return the run's events of these `kinds`, or all of them, as JSON objects."""
    events = map(json.loads, (Path(run) / "events.jsonl").read_text().splitlines())
    return [event for event in events if not kinds or event["event"] in kinds]
