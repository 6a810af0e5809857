"""Search and training under --memory-budget."""

import json
import subprocess
import sys

import pytest

import edgenas
from edgenas.training.step import footprint, guards
from tests.support.latency import simulate_device
from tests.support.memory import GIB, MIB, FakeSensor
from tests.support.runs import QUICK_SEARCH, read_events
from tests.support.training_steps import create_architecture

pytestmark = pytest.mark.slow


def measure_peak_rss_bytes(python_arguments, working_directory):
    """Run Python with the arguments, and return its peak memory as the kernel reports it."""
    # A child inherits its parent's high-water mark, so a small intermediate process starts it.
    code = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True);"
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    command = [sys.executable, "-c", code, sys.executable, *map(str, python_arguments)]
    return 1024 * int(subprocess.check_output(command, cwd=working_directory).split()[-1])


def test_search_records_oversized_candidates_as_infeasible_and_continues(
    color_dataset, tmp_path, monkeypatch
):
    simulate_device(monkeypatch)
    monkeypatch.setattr(guards, "HostSensor", FakeSensor)
    monkeypatch.setattr(footprint, "_WEIGHT_COPY_COUNT", 5000)
    options = QUICK_SEARCH | {"latency_budget": 20, "memory_budget": "1GiB"}
    run = edgenas.search(data=color_dataset, out=tmp_path / "run", **options)
    reasons = [event["reason"] for event in read_events(run, "infeasible")]
    assert reasons and all("(--memory-budget) is 1.00 GiB" in reason for reason in reasons)
    assert len(run.candidates) == 3 and run.winner.final


def test_train_command_peak_rss_stays_within_the_budget(color_dataset, tmp_path):
    (tmp_path / "net.json").write_text(json.dumps(create_architecture(side=128, width=32)))
    budget_bytes = measure_peak_rss_bytes(["-c", "import torch"], tmp_path) + 550 * MIB
    run_without_triton = (
        "import runpy, sys; sys.modules['triton'] = None;"
        "runpy.run_module('edgenas', run_name='__main__')"
    )
    arguments = ["-c", run_without_triton, "train", "net.json", "--data", color_dataset]
    arguments += ["--profile", "cpu", "--epochs", 1, "--batch-size", 160]
    arguments += ["--memory-budget", budget_bytes, "--out", "run"]
    peak_bytes = measure_peak_rss_bytes(arguments, tmp_path)
    assert peak_bytes <= budget_bytes
    report = edgenas.export(tmp_path / "run", memory_budget=64 * GIB, quiet=True).report
    assert report["memory"]["peak_bytes"] == pytest.approx(peak_bytes, rel=0.03)
    assert report["memory"]["budget_bytes"] == budget_bytes
    assert report["memory"]["last_plan"]["plan"]["micro_batch_size"] < 160
    assert "batches of 160 in " in (tmp_path / "run/bundle/report.md").read_text()
