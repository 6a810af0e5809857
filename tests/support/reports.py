"""Stored events to build reports from, and access to a page's data without a browser."""

import json
import re
from pathlib import Path

from edgenas.runs.events import parse_event
from edgenas.runs.migration import migrate_event
from edgenas.runs.state import RunState

DEMONSTRATION_PATH = Path(__file__).parents[2] / "examples/demonstration.jsonl"
CONDITIONS = {
    "device": "CPU: test",
    "runtime": "onnxruntime",
    "runtime_version": "1.0",
    "precision": "fp32",
    "threads": 1,
    "power_mode": None,
}
MEMORY = {
    "kind": "RAM",
    "budget_bytes": 2**31,
    "limit_bytes": 2**31,
    "used_bytes": 2**29,
    "peak_bytes": 2**30,
}
LATENCY = {"p50": 2.0, "p95": 2.5, "p99": 3.0, "calls": 100}


def read_stored_events(path, *kinds):
    """Return the JSON objects of a log, or of a run's log. `kinds` filters them by `event`."""
    path = Path(path)
    lines = (path / "events.jsonl" if path.is_dir() else path).read_text().splitlines()
    return [event for event in map(json.loads, lines) if not kinds or event["event"] in kinds]


def write_stored_events(path, events):
    path.write_text("".join(f"{json.dumps(event)}\n" for event in events))
    return path


def parse_events(stored_events):
    return [parse_event(migrate_event(event)) for event in stored_events]


def create_state(stored_events):
    return RunState.from_events(parse_events(stored_events))


def extract_figures(page_text):
    """Return the JSON of each Plotly figure in a page."""
    scripts = re.findall('<script type="application/json">(.*?)</script>', page_text)
    return [json.loads(script) for script in scripts]


def create_captioner_events(*, budget_ms=None, latency=None):
    """Return the start, epoch, trained, winner and finished events of a format-1 captioner."""
    start = {
        "event": "start",
        "conditions": CONDITIONS,
        "reference_ms": 0.4,
        "latency_budget_ms": budget_ms,
        "device": "cpu",
        "input_sizes": [[16, 16]],
        "train_images": 87,
        "val_images": 15,
        "unreadable": {},
        "task": {
            "words": ["<end>", "<unknown>", "a", "square"],
            "most_words": 8,
            "captions_per_image": 2,
            "decoder_size": 16,
            "fine_tune": False,
        },
    }
    epoch = {
        "event": "epoch",
        "id": 0,
        "epoch": 2.0,
        "train_loss": 2.2,
        "val_loss": 2.1,
        "val_bleu4": 25.0,
        "mirror": False,
        "shift": 0.0,
        "erase": 0.0,
    }
    trained = {
        "event": "trained",
        "id": 0,
        "score": {"error": 0.75, "loss": 2.1, "images": 15, "epochs": 2.0},
        "weights": "0-00000000.safetensors",
        "cost_s": 1.0,
        "seconds_per_image": 0.001,
        "parent": None,
        "schedule": {"epochs": 2.0, "batch_size": 16},
        "architecture": {"space": "edge"},
        "summary": "16x16: 8",
        "latency": latency,
        "params": 1500,
        "macs": 2000,
        "stages": [{"name": "stem", "layers": "conv", "output_shape": [8, 2, 2], "macs": 2000}],
        "final": True,
        "grid": [2, 2],
        "bleu": [70.0, 50.0, 35.0, 25.0],
        "examples": [["a <b>square</b>", "a | square"]],
    }
    events = [start, epoch, trained, {"event": "winner", "id": 0}, {"event": "finished"}]
    return [
        event | {"command": 0, "elapsed_s": float(index), "memory": MEMORY}
        for index, event in enumerate(events)
    ]


def create_captioner_report():
    """Return a captioner's report.json in format 1, which lacks many of the shared keys."""
    latency_ms = {"p50": 4.0, "p95": 5.0, "p99": 6.0}
    graph = {"params": 750, "macs": 2000, "latency_ms": latency_ms, "gpu": None}
    return {
        "task": "captioning",
        "network": "16x16: 8",
        "epochs": 2.0,
        "input_shape": [1, 3, 16, 16],
        "grid": [2, 2],
        "words": 4,
        "beam": 3,
        "params": 1500,
        "steps": 4,
        "macs": 10_000,
        "macs_by_stage": {"stem": 2000, "decoder": 8000},
        "graphs": {"encoder": graph, "decoder": graph},
        "latency_ms": latency_ms,
        "latency_calls": 400,
        "latency_drift": 1.0,
        "gpu": None,
        "board": None,
        **CONDITIONS,
        "test_images": 18,
        "test_images_unreadable": 2,
        "test_bleu": [60.0, 45.0, 30.0, 22.5],
        "pytorch_check": {
            "test_bleu": [61.0, 46.0, 31.0, 23.5],
            "same_captions": 17,
            "images": 18,
            "largest_difference": 1e-6,
        },
        "export_memory": MEMORY,
        "latency_budget_ms": None,
        "meets_budget": None,
        "memory": MEMORY | {"last_plan": None, "plan_changes": []},
    }
