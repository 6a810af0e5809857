"""Runs edgenas as a subprocess, and times ONNX files without importing edgenas."""

import json
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import onnxruntime

RESNET8 = Path(__file__).parent.parent / "examples/resnet8.json"
COMMAND = [sys.executable, "-m", "edgenas"]
_SESSION_COUNT, _ROUNDS_PER_SESSION = 5, 40
_MIN_ROUND_S, _MIN_CALLS_PER_ROUND = 0.004, 10


def run_edgenas(*arguments):
    """Run an edgenas command, and return its standard output."""
    return subprocess.check_output([*COMMAND, *map(str, arguments)], text=True)


def measure_resnet8_ms():
    report = json.loads(run_edgenas("measure", RESNET8, "--profile", "cpu", "--json"))
    return report["latency_ms"]["p50"]


def open_bare_session(model):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(model, options)


def measure_interleaved_ms(models):
    """Return the median latency of each ONNX model in bare ONNX Runtime, on one thread.

    The models are timed in interleaved rounds, so that drift in the CPU's speed affects all alike.
    """
    times_s: list[list[float]] = [[] for _ in models]
    for _ in range(_SESSION_COUNT):
        sessions = [open_bare_session(model) for model in models]
        for _ in range(_ROUNDS_PER_SESSION):
            for session, model_times_s in zip(sessions, times_s, strict=True):
                model_times_s.append(_time_round_s(session))
    return 1000 * np.median(times_s, axis=1)


def _time_round_s(session):
    """Return the median time of one round's calls, after a warm-up call."""
    (model_input,) = session.get_inputs()
    inputs = {model_input.name: np.random.default_rng(0).random(model_input.shape, np.float32)}
    session.run(None, inputs)
    timestamps_s = [time.perf_counter()]
    while (
        len(timestamps_s) <= _MIN_CALLS_PER_ROUND
        or timestamps_s[-1] - timestamps_s[0] < _MIN_ROUND_S
    ):
        session.run(None, inputs)
        timestamps_s.append(time.perf_counter())
    return np.median(np.diff(timestamps_s))
