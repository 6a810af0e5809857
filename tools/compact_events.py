"""Print a finished run's events as compact JSON, without those of resumes and exports.

Usage: python tools/compact_events.py RUN > examples/demonstration.jsonl
"""

import json
import sys
from pathlib import Path

from edgenas.runs.event_log import EventLog

OMITTED_EVENTS = ("checkpoint", "resume", "stopped", "export")

for event in EventLog(Path(sys.argv[1]) / "events.jsonl").read():
    if event.event not in OMITTED_EVENTS:
        print(json.dumps(event.to_json(), separators=(",", ":")))
