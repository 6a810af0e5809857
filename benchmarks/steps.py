"""Measure the StepRunner's overhead per training step, relative to the bare update.

Usage: python benchmarks/steps.py [--profile cuda]

Two copies of a network take alternating steps. One copy uses the memory guard, the planner, the
rollback copy and, on a GPU, a CUDA graph. Then a large network trains under a 1 GiB budget.
"""

import argparse
import json
import time
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from memory import RESNET20

from edgenas.core.units import format_bytes
from edgenas.data.augmentation import Augmentation
from edgenas.device.detection import detect_machine
from edgenas.device.guard import GuardSettings
from edgenas.device.profiles import load_profile
from edgenas.report.formatting import describe_plan
from edgenas.tasks.classification.spec import ClassificationSpec
from edgenas.tasks.classification.task import ClassificationTask
from edgenas.tasks.classification.training import create_workload
from edgenas.training.recipes import Recipe
from edgenas.training.step.footprint import Workload
from edgenas.training.step.guards import create_memory_guards
from edgenas.training.step.plan import create_plan_rules
from edgenas.training.step.planner import PlanChange, Planner
from edgenas.training.step.runner import StepRunner, prepare_workload
from edgenas.training.step.update import Updater

RESNET8 = json.loads((Path(__file__).parent.parent / "examples/resnet8.json").read_text())
FIVE_LAYERS = {
    "stem": {"width": 24, "stride": 2},
    "stages": [{"width": 32}, {"width": 48, "downsample": "pool"}, {"width": 64, "depth": 2}],
}
TWO_LAYERS = {
    "input_size": [16, 16],
    "stem": {"width": 16},
    "stages": [{"width": 24, "downsample": "pool"}],
}
CASES = [
    ("Two layers, 16x16", TWO_LAYERS, 32),
    ("Five layers, 32x32", FIVE_LAYERS, 32),
    ("Five layers, 32x32", FIVE_LAYERS, 256),
    ("ResNet-8", RESNET8, 32),
    ("ResNet-8", RESNET8, 256),
    ("ResNet-20, 96x96", RESNET20, 32),
]
CLASS_COUNT = 10
TASK = ClassificationTask(ClassificationSpec(class_count=CLASS_COUNT))
FIRST_TRAINING_IMAGE_COUNT = 6_000
CASE_DURATION_S = {"cpu": 15, "cuda": 3}
MIN_STEP_COUNT, WARMUP_STEP_COUNT = 12, 6


class Training(NamedTuple):
    """A planned training of one network on one random batch."""

    workload: Workload
    optimizers: list[torch.optim.Optimizer]
    planner: Planner
    batch: list[torch.Tensor]
    planning_s: float
    plan_changes: list[PlanChange]


def time_call(function, device):
    """Return the seconds that `function` takes, including queued GPU work, and its result."""
    start_s = time.perf_counter()
    result = function()
    if device == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() - start_s, result


def create_training(architecture, batch_size, rules, guard):
    network = TASK.build_model(architecture)
    workload, plan_changes = create_workload(network), list[PlanChange]()
    workload.model.to(rules.device, memory_format=torch.channels_last)

    def create_planner():
        footprint = prepare_workload(workload, rules, batch_size)
        return Planner(footprint, rules, batch_size, guard, plan_changes.append)

    planning_s, planner = time_call(create_planner, rules.device)
    optimizers = Recipe().create_optimizers(network, planner.plan.amp, 10_000)
    input_size, rng = network.input_size, np.random.default_rng(0)
    arrays = (
        rng.integers(256, size=(batch_size, *input_size, 3), dtype=np.uint8),
        rng.integers(CLASS_COUNT, size=batch_size),
        Augmentation(shift=1 / 8).sample(batch_size, input_size, rng).indices,
    )
    batch = [torch.from_numpy(array).to(rules.device) for array in arrays]
    return Training(workload, optimizers, planner, batch, planning_s, plan_changes)


def report_overhead(name, architecture, batch_size, rules, guard):
    """Print one table row: the bare step's time, and the overheads of the runner and planning."""
    training = create_training(architecture, batch_size, rules, guard)
    plan, batch = training.planner.plan, training.batch
    runner = StepRunner(training.workload, training.optimizers, training.planner)
    bare = create_training(architecture, batch_size, rules, guard)
    updater = Updater(bare.workload, bare.optimizers, rules.device, plan.amp)
    steps = partial(updater.apply_update, plan, batch), partial(runner.run_step, lambda: batch, 0)
    times_s: list[list[float]] = []
    deadline_s = time.perf_counter() + CASE_DURATION_S[rules.device]
    with runner.enter_training_context():
        while time.perf_counter() < deadline_s or len(times_s) < MIN_STEP_COUNT:
            order = slice(None, None, 1 if len(times_s) % 2 else -1)
            times_s.append([time_call(step, rules.device)[0] for step in steps[order]][order])
    # Means and not medians, because the guard reads its sensor in only some steps.
    bare_s, runner_s = np.mean(times_s[WARMUP_STEP_COUNT:], axis=0)
    step_count = FIRST_TRAINING_IMAGE_COUNT / batch_size
    total_ratio = (step_count * runner_s + training.planning_s) / (step_count * bare_s)
    print(
        f"| {name} | {batch_size} | {1000 * bare_s:.2f} | {runner_s / bare_s - 1:+.1%} "
        f"| {1000 * training.planning_s:.0f} | {total_ratio - 1:+.1%} |"
    )


def report_budgeted_training(rules, guard):
    """Print the plan, step time and peak memory of ResNet-20 with 1 GiB available."""
    guard.release_caches()
    guard.budget_bytes = guard.read().used_bytes + 2**30
    training = create_training(RESNET20, 256, rules, guard)
    runner, peak_bytes = StepRunner(training.workload, training.optimizers, training.planner), 0
    with runner.enter_training_context():
        for seed in range(5):
            step = partial(runner.run_step, lambda: training.batch, seed)
            step_s, _ = time_call(step, rules.device)
            peak_bytes = max(peak_bytes, guard.read().used_bytes)
    print(
        f"\nResNet-20 under a budget of {format_bytes(guard.budget_bytes)}: "
        f"{describe_plan(training.plan_changes[-1].model_dump())}; {1000 * step_s:.0f} ms per "
        f"step, with {format_bytes(peak_bytes)} of {guard.sensor.name} in use."
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--profile", default="cpu")
    profile, machine = load_profile(parser.parse_args().profile), detect_machine()
    rules = create_plan_rules(profile, machine)
    print(torch.cuda.get_device_name() if rules.device == "cuda" else machine.cpu, end="\n\n")
    print(
        "| Network | Batch | Bare step, ms | With the runtime | Planning, ms | Over 6,000 images |"
    )
    print("|---|---|---|---|---|---|")
    guard_settings = GuardSettings(profile.memory.share)
    with create_memory_guards(rules.device, machine.is_jetson, guard_settings) as guards:
        # A warm-up: the first footprint measurement of a process loads libraries.
        create_training(RESNET8, 32, rules, guards.training)
        for name, architecture, batch_size in CASES:
            report_overhead(name, architecture, batch_size, rules, guards.training)
        report_budgeted_training(rules, guards.training)


if __name__ == "__main__":
    main()
