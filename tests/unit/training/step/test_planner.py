import subprocess
import sys
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import torch

from edgenas.data.loader import BatchLoader
from edgenas.device import guard as guard_module
from edgenas.device.guard import GuardSettings, InsufficientMemoryError, MemoryGuard
from edgenas.device.heap import release_freed_memory
from edgenas.device.sensors import HostSensor
from edgenas.training.step import planner as planner_module
from edgenas.training.step.footprint import Footprint
from edgenas.training.step.plan import PlanRules
from edgenas.training.step.planner import Planner
from edgenas.training.trainer import Schedule, Trainer, TrainingCallbacks, TrainingResources
from tests.support.memory import MIB, create_fake_guard, create_host_guard
from tests.support.networks import build_classifier
from tests.support.training import create_classification_module, create_examples
from tests.support.training_steps import create_architecture, create_footprint

CLASS_COUNT = 3


def collect_plan_changes(guard, epochs, on_step=lambda: None):
    """Train a network whose unsplit batch needs about 400 MiB, and return the plan changes."""
    pixels = np.random.default_rng(0).integers(256, size=(128, 96, 96, 3), dtype=np.uint8)
    splits = tuple(create_examples(pixels, np.arange(count) % 3) for count in (128, 4))
    changes = []
    resources = TrainingResources(PlanRules(), guard, BatchLoader(torch.device("cpu")))
    callbacks = TrainingCallbacks(on_step=lambda _: on_step(), on_plan=changes.append)
    schedule = Schedule(epochs=epochs, batch_size=128)
    module = create_classification_module(
        build_classifier(create_architecture(), CLASS_COUNT), *splits
    )
    result = Trainer(module, schedule, resources, callbacks).run()
    assert result.epochs == epochs and result.validation
    return changes


def test_planner_raises_if_the_smallest_plan_does_not_fit():
    footprint = create_footprint([1] * 10, [8] * 10)
    with pytest.raises(InsufficientMemoryError, match="Training needs about"):
        Planner(footprint, PlanRules(), 128, create_fake_guard(200 * MIB))


@pytest.mark.slow
def test_planner_reduces_and_restores_the_plan_around_a_competing_process(monkeypatch):
    monkeypatch.setattr(planner_module, "_INITIAL_UPGRADE_INTERVAL_STEPS", 2)
    monkeypatch.setattr(guard_module, "_MAX_POLL_INTERVAL_S", 0)
    code = "input(); allocation = b'x' * 700 * 2**20; print(flush=True); input()"
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    release_freed_memory()
    with subprocess.Popen([sys.executable, "-c", code], **pipes, bufsize=0) as competitor:
        # Simulate a small board that runs only these two processes.
        processes = psutil.Process(), psutil.Process(competitor.pid)
        total_bytes = processes[0].memory_info().rss + 1150 * MIB
        free_bytes_samples, step_count = [], 0

        def read_virtual_memory():
            used_bytes = sum(process.memory_info().rss for process in processes)
            free_bytes_samples.append(total_bytes - used_bytes)
            return SimpleNamespace(available=free_bytes_samples[-1])

        def control_competitor():
            nonlocal step_count
            step_count += 1
            if step_count == 1:
                release_freed_memory()  # so that the competitor's allocation fits
                competitor.stdin.write(b"\n")
                competitor.stdout.readline()
            if step_count == 4:
                competitor.kill()

        monkeypatch.setattr(psutil, "virtual_memory", read_virtual_memory)
        guard = MemoryGuard(HostSensor(), GuardSettings(0.9))
        changes = collect_plan_changes(guard, epochs=9, on_step=control_competitor)
    assert [change.reason for change in changes] == [
        "start",
        "other processes reduced the available memory",
        "more memory became available",
    ]
    sizes = [change.plan.micro_batch_size for change in changes]
    assert sizes[0] == sizes[2] == 128 > sizes[1]
    assert min(free_bytes_samples) > 0


@pytest.mark.slow
def test_layer_checks_enforce_the_budget_if_the_prediction_is_too_low(monkeypatch):
    monkeypatch.setattr(Footprint, "compute_peak_bytes", lambda self: [MIB / 2] * 6)
    monkeypatch.setattr(Footprint, "fragmentation_bytes", 0)
    release_freed_memory()
    budget_bytes = psutil.Process().memory_info().rss + 250 * MIB
    guard = create_host_guard(budget_bytes)
    changes = collect_plan_changes(guard, epochs=2)
    assert changes[1].reason == "memory usage approached the limit"
    sizes = [change.plan.micro_batch_size for change in changes]
    assert all(earlier > later for earlier, later in pairwise(sizes))
    assert guard.peak_bytes <= budget_bytes
