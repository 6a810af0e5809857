"""Kill searches with SIGKILL at random times in every stage, and resume each one.

Usage: python benchmarks/kills.py [--kills 30] [--data IMAGE_DIRECTORY]

A resume is valid if the log keeps all its events, no evaluation is repeated, and the winner is
fully trained, meets the latency budget, and exports with a test accuracy near its validation's.
"""

import argparse
import json
import os
import random
import shutil
import subprocess
import tempfile
import time
from collections import Counter
from pathlib import Path

from outside import COMMAND

import edgenas
from edgenas.runs.event_log import EventLog

BUDGET_MS = 0.06
COUNT_LIMITED_OPTIONS = ["--evaluations", "5", "--epochs", "1.5", "--final-epochs", "6"]
TIME_LIMITED_OPTIONS = ["--time", "20s"]
# The final training is long enough to write a checkpoint.
LONG_TRAINING_OPTIONS = ["--evaluations", "2", "--epochs", "0.5", "--time", "50s"]
# The events that start and end each stage. None is the creation of the event log.
STAGES = {
    "startup": (None, "start"),
    "initial probes": ("start", "ladder"),
    "exploration": ("ladder", "explored"),
    "selection": ("explored", "winner"),
    "final training": ("winner", "finished"),
}


def start_search(*arguments):
    command = [*COMMAND, "search", "--quiet", *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)


def read_events(run_directory):
    return EventLog(run_directory / "events.jsonl").read()


def get_stage(run_directory):
    kinds = {event.event for event in read_events(run_directory)}
    return next((name for name, (_, end) in STAGES.items() if end not in kinds), "finished")


def kill_after_event(process, run_directory, event_kind, delay_s):
    """Kill `process` `delay_s` after it logs `event_kind`, or after it creates the log for None."""
    log_path = run_directory / "events.jsonl"
    marker = f'"event": "{event_kind}"' if event_kind else ""
    while process.poll() is None and not (log_path.exists() and marker in log_path.read_text()):
        time.sleep(0.005)
    time.sleep(delay_s)
    process.kill()
    process.communicate()


def verify_resumed_run(run_directory, events_before_kill, limit_s):
    """Assert that the resumed run is valid, and return its test accuracy."""
    events = read_events(run_directory)
    assert events[: len(events_before_kill)] == events_before_kill, "the resume changed the log"
    evaluated = [json.dumps(event.architecture) for event in events if event.event == "candidate"]
    assert len(set(evaluated)) == len(evaluated), "an evaluation was repeated"
    winner = edgenas.open_run(run_directory).winner
    assert winner.final and winner.latency.p50 <= BUDGET_MS
    elapsed_s = events[-1].elapsed_s
    assert not limit_s or elapsed_s <= 1.1 * limit_s, f"{elapsed_s} s exceeds --time {limit_s}s"
    accuracy = edgenas.export(run_directory, quiet=True).report["test_accuracy"]
    assert abs(accuracy - (1 - winner.score.error)) < 0.1
    return accuracy


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=30)
    parser.add_argument("--data", default="sample")
    arguments, rng, kills_by_stage = parser.parse_args(), random.Random(0), Counter[str]()
    common_options = ["--profile", "cpu", "--data", arguments.data, "--latency-budget", BUDGET_MS]
    with tempfile.TemporaryDirectory() as temporary_directory:
        reference_run = Path(temporary_directory, "reference")
        start_search(*common_options, *COUNT_LIMITED_OPTIONS, "--out", reference_run).communicate()
        event_times_s = {event.event: event.elapsed_s for event in read_events(reference_run)}
        event_times_s[None] = 1.0
        for index in range(arguments.kills):
            # An empty cache, so that kills also interrupt decoding.
            os.environ["EDGENAS_CACHE"] = f"{temporary_directory}/cache{index}"
            start_kind, end_kind = list(STAGES.values())[index % len(STAGES)]
            options = TIME_LIMITED_OPTIONS if index % 2 else COUNT_LIMITED_OPTIONS
            delay_s = rng.random() * (event_times_s[end_kind] - event_times_s[start_kind])
            if index % 15 == 14:
                options, start_kind = LONG_TRAINING_OPTIONS, "checkpoint"
            run_directory = Path(temporary_directory, str(index))
            # If the search finishes before the kill, retry with half the delay.
            while not run_directory.exists() or get_stage(run_directory) == "finished":
                shutil.rmtree(run_directory, ignore_errors=True)
                process = start_search(
                    *common_options, *options, "--seed", index, "--out", run_directory
                )
                kill_after_event(process, run_directory, start_kind, delay_s)
                delay_s /= 2
            events_before_kill, stage = read_events(run_directory), get_stage(run_directory)
            resume = start_search("--resume", run_directory)
            stderr = resume.communicate()[1]
            assert resume.returncode == 0, stderr
            limit_s = float(options[-1].removesuffix("s")) if "--time" in options else None
            accuracy = verify_resumed_run(run_directory, events_before_kill, limit_s)
            print(f"{index}: killed during {stage}, test accuracy {accuracy:.1%}", flush=True)
            kills_by_stage[stage] += 1
    print(f"All {kills_by_stage.total()} resumed to a valid result: {dict(kills_by_stage)}")


if __name__ == "__main__":
    main()
