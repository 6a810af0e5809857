"""Resuming a run after crashes, signals, damaged files and a changed environment."""

import errno
import functools
import itertools
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import time

import pytest
from PIL import Image

import edgenas
from edgenas import EdgenasError
from edgenas.algorithms import successive_halving
from edgenas.device.detection import Machine
from edgenas.execution.job_trainer import JobTrainer
from edgenas.measurement.meter import LatencyMeter
from edgenas.training import trainer
from edgenas.workflows.search.time_budget import TimeBudget
from tests.support.crashes import (
    get_deterministic_events,
    match_event,
    run_with_repeated_crashes,
    simulate_crash,
)
from tests.support.datasets import write_class_images
from tests.support.latency import simulate_device
from tests.support.memory import GIB
from tests.support.runs import QUICK_SEARCH, read_events

# More evaluations than the initial population, so every knowledge source and the surrogate run.
LONG_SEARCH = QUICK_SEARCH | {"evaluations": 9, "epochs": 3, "final_epochs": 4}
# The budget keeps the networks small, and so the tests fast.
SHORT_SEARCH = QUICK_SEARCH | {"latency_budget": 0.3}

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def deterministic_search(monkeypatch):
    """Make latencies deterministic, and let a small dataset have every halving rung."""
    simulate_device(monkeypatch)
    monkeypatch.setattr(successive_halving, "_MIN_FIRST_RUNG_IMAGES", 10)


@pytest.fixture
def stopped_run(color_dataset, tmp_path):
    """The path of a run that crashed after two candidates. Its images are in ../data."""
    data = shutil.copytree(color_dataset, tmp_path / "data")
    with simulate_crash(match_event("candidate", id=2)):
        edgenas.search(data=data, out=tmp_path / "run", **SHORT_SEARCH)
    return tmp_path / "run"


def write_events(run_path, events):
    (run_path / "events.jsonl").write_text("".join(json.dumps(event) + "\n" for event in events))


def list_weight_files(run):
    return sorted(path.name for path in run.path.glob("weights/*"))


@pytest.mark.parametrize("latency_budget", [0.3, None])
def test_search_with_repeated_crashes_equals_an_uninterrupted_search(
    color_dataset, tmp_path, monkeypatch, latency_budget
):
    if latency_budget is None:  # small networks only, for speed
        monkeypatch.setattr(TimeBudget, "compute_affordable_latency_ms", lambda self: 1)
    options = LONG_SEARCH | {"data": color_dataset, "latency_budget": latency_budget}
    expected_run = edgenas.search(out=tmp_path / "uninterrupted", **options)
    monkeypatch.setattr(trainer, "CHECKPOINT_INTERVAL_S", 0)
    run, attempt_count = run_with_repeated_crashes(range(3, 16), out=tmp_path / "run", **options)
    assert attempt_count > 12 and len(read_events(run, "promotion")) == 5
    assert get_deterministic_events(run) == get_deterministic_events(expected_run)
    assert list_weight_files(run) == list_weight_files(expected_run)


def test_resume_continues_the_elapsed_time_and_the_training_from_the_log(
    color_dataset, tmp_path, monkeypatch
):
    monkeypatch.setattr(trainer, "CHECKPOINT_INTERVAL_S", 0)
    run_path, limit_s = tmp_path / "run", 180
    options = SHORT_SEARCH | {"time": limit_s, "final_epochs": None}
    with simulate_crash(lambda event: event.get("position", {}).get("steps", 0) > 30):
        edgenas.search(data=color_dataset, out=run_path, **options)

    # Edit the log as if the crash had come 1 s before the end of the final training.
    events = read_events(run_path)
    index = max(index for index, event in enumerate(events) if event["event"] == "checkpoint")
    checkpoint = events[index]
    assert checkpoint["schedule"]["fill_time"]
    skipped_s = checkpoint["schedule"]["seconds"] - checkpoint["position"]["seconds"] - 1
    checkpoint["position"]["seconds"] += skipped_s
    checkpoint["elapsed_s"] += skipped_s
    write_events(run_path, events[: index + 1])

    run = edgenas.search(resume=run_path, quiet=True)
    (resumed,), (finished,) = read_events(run, "resume"), read_events(run, "finished")
    assert 0.9 * limit_s < checkpoint["elapsed_s"] <= resumed["elapsed_s"]
    # The margin is for load. A training that restarted its timer would take `limit_s` more.
    assert resumed["elapsed_s"] < finished["elapsed_s"] < limit_s + 30
    steps = [
        event["position"]["steps"]
        for event in read_events(run, "checkpoint")
        if event["schedule"] == checkpoint["schedule"]
    ]
    assert len(steps) > 1 and steps == sorted(set(steps)) and run.winner.final


def start_command(working_directory, *arguments):
    # A suite that a shell starts in the background ignores SIGINT, and a child would inherit that.
    restore_sigint = functools.partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    return subprocess.Popen(
        [sys.executable, "-m", "edgenas", *map(str, arguments)],
        cwd=working_directory,
        text=True,
        preexec_fn=restore_sigint,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    )


def test_signals_in_each_stage_lose_no_recorded_work(color_dataset, tmp_path):
    options = ["--profile", "cpu", "--data", color_dataset, "--latency-budget", 0.1, "--out", "run"]
    options += ["--evaluations", 5, "--epochs", 4, "--final-epochs", 60]
    log_path, rng, previous_log = tmp_path / "run/events.jsonl", random.Random(0), b""
    # Each signal is sent once its attempt has appended this text to the log.
    signals_and_triggers = [
        (signal.SIGKILL, b""),
        (signal.SIGKILL, b'"candidate"'),
        (signal.SIGINT, b'"candidate"'),
        (signal.SIGTERM, b'"epoch"'),
        (signal.SIGKILL, b'"plan"'),
    ]
    for attempt, (signal_number, trigger) in enumerate(signals_and_triggers):
        arguments = [*options, "--resume"] if attempt else options
        with start_command(tmp_path, "search", *arguments) as process:
            while not (log_path.exists() and trigger in log_path.read_bytes()[len(previous_log) :]):
                assert process.poll() is None, process.stderr.read()
                time.sleep(0.01)
            time.sleep(rng.random() / 20)
            process.send_signal(signal_number)
            stderr = process.stderr.read()
        assert process.returncode != 0 and "Traceback" not in stderr
        assert signal_number == signal.SIGKILL or "edgenas search --resume run" in stderr
        assert log_path.read_bytes().startswith(previous_log)
        previous_log = log_path.read_bytes()
    with start_command(tmp_path, "search", "--resume") as process:
        assert "Next: edgenas export run" in process.communicate()[0]
    assert process.returncode == 0 and log_path.read_bytes().startswith(previous_log)
    assert [event["id"] for event in read_events(log_path.parent, "candidate")] == [0, 1, 2, 3, 4]
    assert edgenas.export(log_path.parent, quiet=True).report["test_accuracy"] > 0.9


def test_resume_of_a_finished_run_changes_nothing(finished_run, tmp_path):
    run_path = shutil.copytree(finished_run.path, tmp_path / "run")
    original_log = (run_path / "events.jsonl").read_bytes()
    assert edgenas.search(resume=run_path).winner == finished_run.winner
    assert (run_path / "events.jsonl").read_bytes() == original_log


def test_resume_truncates_a_partial_last_line(stopped_run):
    with (stopped_run / "events.jsonl").open("ab") as log:
        log.write(b'{"event": "cand')
    assert len(edgenas.open_run(stopped_run).candidates) == 2
    assert len(edgenas.search(resume=stopped_run, quiet=True).candidates) == 3
    assert all(map(json.loads, (stopped_run / "events.jsonl").read_text().splitlines()))


def test_resume_reports_a_damaged_line_and_leaves_the_log_unchanged(finished_run, tmp_path):
    log_path = shutil.copytree(finished_run.path, tmp_path / "run") / "events.jsonl"
    damaged_log = log_path.read_bytes().replace(b'{"event": "stage"', b"\0", 1)
    log_path.write_bytes(damaged_log)
    with pytest.raises(EdgenasError, match=r"Line 2 of .* is damaged"):
        edgenas.search(resume=log_path.parent)
    assert log_path.read_bytes() == damaged_log


@pytest.mark.parametrize(
    "corrupt",
    [lambda content: content[:999], lambda content: content[:-99] + bytes(99)],
    ids=["truncated", "zeroed"],
)
def test_resume_retrains_damaged_weights(color_dataset, tmp_path, corrupt):
    run = edgenas.search(data=color_dataset, out=tmp_path / "run", **SHORT_SEARCH)
    for path in run.path.glob(f"weights/{run.winner.id}-*"):
        path.write_bytes(corrupt(path.read_bytes()))
    with pytest.raises(EdgenasError, match=r"damaged.*--resume"):
        edgenas.export(run, quiet=True)
    assert edgenas.search(resume=run, quiet=True).candidates == run.candidates
    assert edgenas.export(run, quiet=True).report["test_accuracy"] > 0.9


def test_train_resumes_from_the_checkpoint_before_a_damaged_one(
    finished_run, tmp_path, monkeypatch
):
    monkeypatch.setattr(trainer, "CHECKPOINT_INTERVAL_S", 0)
    uninterrupted_path = shutil.copytree(finished_run.path, tmp_path / "uninterrupted")
    run_path = shutil.copytree(finished_run.path, tmp_path / "run")
    with simulate_crash(lambda event: event.get("epoch", 0) > 2):
        edgenas.train(run_path, epochs=4, quiet=True)
    last_checkpoint = read_events(run_path, "checkpoint")[-1]
    (run_path / "weights" / last_checkpoint["file"]).write_bytes(b"")
    # `search --resume` applies to the first command, which has finished.
    assert edgenas.search(resume=run_path).winner == finished_run.winner
    resumed_run = edgenas.train(run_path, resume=True, quiet=True)
    assert resumed_run.winner == edgenas.train(uninterrupted_path, epochs=4, quiet=True).winner
    steps = [event["position"]["steps"] for event in read_events(run_path, "checkpoint")]
    repeated_steps = {step for step in steps if steps.count(step) > 1}
    assert repeated_steps == {last_checkpoint["position"]["steps"]}


@pytest.mark.parametrize("successful_sync_count", [20, 21, 22, 33])
def test_search_stops_on_a_full_disk_and_resumes(
    color_dataset, tmp_path, monkeypatch, successful_sync_count
):
    original_fsync, sync_indices = os.fsync, itertools.count()

    def fsync(descriptor):
        if next(sync_indices) >= successful_sync_count:
            raise OSError(errno.ENOSPC, "No space left on device")
        original_fsync(descriptor)

    with monkeypatch.context() as patch, pytest.raises(EdgenasError, match=r"disk is full.*resume"):
        patch.setattr(os, "fsync", fsync)
        edgenas.search(data=color_dataset, out=tmp_path / "run", **SHORT_SEARCH)
    assert edgenas.search(resume=tmp_path / "run", quiet=True).winner.final
    assert not list(tmp_path.rglob("*.partial"))


def overwrite_validation_image(data):
    path = json.loads((data.parent / "run/dataset.json").read_text())["val"]["paths"][0]
    Image.new("RGB", (16, 16)).save(data / path)


@pytest.mark.parametrize(
    ("modify_data", "message"),
    [
        (
            overwrite_validation_image,
            r"1 image\(s\) .* have changed since the run began, such as 'blue/",
        ),
        (lambda data: (data / "red/3.png").unlink(), "1 were removed or renamed, such as 'red/3"),
        (lambda data: (data / "red/3.png").rename(data / "blue/x.png"), "removed or renamed"),
        (lambda data: write_class_images(data, 4, classes={"gray": (9, 9, 9)}), "4 were added"),
        (shutil.rmtree, "If they have moved, pass their directory as --data"),
    ],
    ids=["overwritten", "removed", "renamed", "added", "missing"],
)
def test_resume_rejects_changed_data(stopped_run, modify_data, message):
    original_log = (stopped_run / "events.jsonl").read_bytes()
    modify_data(stopped_run.parent / "data")
    with pytest.raises(EdgenasError, match=message):
        edgenas.search(resume=stopped_run, quiet=True)
    assert (stopped_run / "events.jsonl").read_bytes() == original_log


def test_resume_accepts_moved_data_and_stores_its_path(stopped_run, color_dataset):
    shutil.rmtree(stopped_run.parent / "data")
    run = edgenas.search(resume=stopped_run, data=color_dataset, quiet=True)
    assert edgenas.export(run, quiet=True).report["test_accuracy"] > 0.9


def test_resume_rejects_another_device(stopped_run, monkeypatch):
    monkeypatch.setattr("edgenas.workflows.lifecycle.detect_machine", lambda: Machine("Other CPU"))
    with pytest.raises(EdgenasError, match=r"device was CPU: .* and is now CPU: Other CPU"):
        edgenas.search(resume=stopped_run, quiet=True)


def test_resume_measures_against_the_stored_reference_latency(stopped_run, monkeypatch):
    # A value that no timing gives, so that a cached or a new reference latency cannot equal it.
    events, stored_reference_ms = read_events(stopped_run), 123.0
    events[0]["reference_ms"] = stored_reference_ms
    write_events(stopped_run, events)
    references_ms, original_measure = set(), LatencyMeter.measure

    def measure(self, *args, **kwargs):
        references_ms.add(self.reference_ms)
        return original_measure(self, *args, **kwargs)

    monkeypatch.setattr(LatencyMeter, "measure", measure)
    edgenas.search(resume=stopped_run, quiet=True)
    assert references_ms == {stored_reference_ms}


def test_repeated_kills_reduce_the_memory_fraction_of_a_training(stopped_run, monkeypatch):
    memory_fractions, original_run = [], JobTrainer.run

    def run_job(self, job, callbacks):
        memory_fractions.append(job.memory_fraction)
        return original_run(self, job, callbacks)

    monkeypatch.setattr(JobTrainer, "run", run_job)
    for _ in range(2):
        with simulate_crash(match_event("candidate")):
            edgenas.search(resume=stopped_run, quiet=True)
    run = edgenas.search(resume=stopped_run, memory_budget="9GiB", quiet=True)
    assert memory_fractions[:4] == pytest.approx([1, 0.6, 0.36, 1])
    assert read_events(run, "finished")[0]["memory"]["budget_bytes"] == 9 * GIB


@pytest.mark.parametrize(
    ("options", "option_name"),
    [
        ({"cells": 4}, "--cells"),
        ({"channels": 8}, "--channels"),
        ({"image_size": 8}, "--image-size"),
    ],
)
def test_train_resume_rejects_size_options(finished_run, tmp_path, options, option_name):
    run_path = shutil.copytree(finished_run.path, tmp_path / "run")
    with simulate_crash(match_event("epoch")):
        edgenas.train(run_path, epochs=2, quiet=True)
    original_log = (run_path / "events.jsonl").read_bytes()
    with pytest.raises(EdgenasError, match=f"{option_name} applies to training a genotype file"):
        edgenas.train(run_path, resume=True, quiet=True, **options)
    assert (run_path / "events.jsonl").read_bytes() == original_log
