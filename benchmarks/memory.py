"""Measure one large training's time under several memory budgets, and with plain PyTorch.

Usage: python benchmarks/memory.py IMAGE_DIRECTORY [--budgets 1.25GiB 1.5GiB ...]

Each row is a whole process: `edgenas train`, or a stock loop with the same network, images,
optimizers, precision and step count. The peak is the maximum resident set size, as in `time -v`.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from edgenas.runs.directory import RunDirectory
from edgenas.runs.events import DiscardedEvent, PlanEvent, WeightsEvent

STAGES = [
    {"width": 32, "depth": 3, "block": "residual"},
    {"width": 64, "depth": 3, "block": "residual", "downsample": "stride"},
    {"width": 128, "depth": 3, "block": "residual", "downsample": "stride"},
]
RESNET20 = {"input_size": [96, 96], "stem": {"width": 32}, "stages": STAGES}


class ProcessCost(NamedTuple):
    """A process's wall-clock time and maximum resident set size."""

    elapsed_s: float
    peak_bytes: int


def train_with_plain_pytorch(run_directory):
    """Repeat the steps and validations of a run's two trainings, without the StepRunner."""
    import torch

    from edgenas.data.cache import ImageCache
    from edgenas.data.loader import to_network_input
    from edgenas.device.profiles import load_profile
    from edgenas.runs.events import StartEvent
    from edgenas.tasks.registry import create_task, load_spec
    from edgenas.training.module import DEFAULT_LABEL_SMOOTHING
    from edgenas.training.recipes import Recipe
    from edgenas.training.step.plan import autocast
    from edgenas.workflows.dataset_setup import load_dataset
    from edgenas.workflows.resources import create_host_guard

    directory = RunDirectory(run_directory)
    events, request = directory.log.read(), directory.header["request"]
    spec = load_spec(next(event for event in events if isinstance(event, StartEvent)))
    dataset = load_dataset(directory, spec, request["data"], "--data")
    plan_event = next(event for event in events if isinstance(event, PlanEvent))
    amp, batch_size = plan_event.plan.amp, plan_event.batch_size
    network = create_task(spec).build_model(request["architecture"])
    network.to(memory_format=torch.channels_last)
    images = ImageCache(dataset, [network.input_size], create_host_guard(load_profile("cpu"), None))
    train_examples = images.get_train_examples(network.input_size)
    val_examples = images.get_val_examples(network.input_size)
    optimizers = Recipe().create_optimizers(network, amp, 100)

    def compute_loss(examples, indices):
        pixels = torch.from_numpy(examples.pixels[examples.rows[indices]])
        labels = torch.from_numpy(examples.labels[indices])
        logits = network(to_network_input(pixels))
        return torch.nn.functional.cross_entropy(
            logits, labels, label_smoothing=DEFAULT_LABEL_SMOOTHING
        )

    def run_validation():
        network.eval()
        with torch.no_grad():
            for indices in torch.arange(len(val_examples)).split(128):
                compute_loss(val_examples, indices.numpy())
        network.train()

    scores = [event.score for event in events if isinstance(event, WeightsEvent | DiscardedEvent)]
    for _ in range(round(scores[-1].epochs * len(train_examples) / batch_size)):
        with autocast("cpu", amp):
            indices = torch.randperm(len(train_examples))[:batch_size].numpy()
            loss = compute_loss(train_examples, indices)
        loss.backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    for event in events:
        if event.event in ("candidate", "epoch"):
            run_validation()


def measure_process(*arguments):
    """Run Python with `arguments`, and return its ProcessCost."""
    start_s = time.perf_counter()
    process = subprocess.Popen([sys.executable, *map(str, arguments)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        exit_code, command = os.waitstatus_to_exitcode(status), " ".join(map(str, arguments))
        sys.exit(f"`python {command}` failed with exit code {exit_code}.")
    return ProcessCost(time.perf_counter() - start_s, usage.ru_maxrss * 1024)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--budgets", nargs="+", default=["4GiB", "2GiB", "1.5GiB", "1.25GiB"])
    parser.add_argument("--genotype", type=Path, help="a network to train in place of ResNet-20")
    parser.add_argument("--batch-size", default=640)
    parser.add_argument("--epochs", default=2)
    parser.add_argument("--profile", default="cpu")
    parser.add_argument("--plain", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.plain:
        train_with_plain_pytorch(Path(arguments.data))
        return
    from edgenas.report.formatting import describe_plan

    with tempfile.TemporaryDirectory() as temporary_directory:
        genotype_path = arguments.genotype or Path(temporary_directory, "network.json")
        if not arguments.genotype:
            genotype_path.write_text(json.dumps(RESNET20))
        rows = []
        for budget in [None, *arguments.budgets]:
            run_directory = Path(temporary_directory, budget or "none")
            cost = measure_process(
                "-m", "edgenas", "train", genotype_path, "--profile", arguments.profile, "--quiet",
                "--data", arguments.data, "--batch-size", arguments.batch_size,
                "--out", run_directory, "--epochs", arguments.epochs,
                *(["--memory-budget", budget] if budget else []),
            )  # fmt: skip
            events = RunDirectory(run_directory).log.read()
            plans = [describe_plan(event.to_json()) for event in events if event.event == "plan"]
            rows.append((budget or "none", "; then ".join(dict.fromkeys(plans)), cost))
        plain_cost = measure_process(__file__, "--plain", Path(temporary_directory, "none"))
    print("| Budget | Plan | Peak | Seconds | Relative to plain |\n|---|---|---|---|---|")
    for budget, plan, (elapsed_s, peak_bytes) in [("plain PyTorch", "", plain_cost), *rows]:
        peak, time_ratio = f"{peak_bytes / 2**30:.3f} GiB", elapsed_s / plain_cost.elapsed_s
        print(f"| {budget} | {plan} | {peak} | {elapsed_s:.0f} | {time_ratio:.2f} |")


if __name__ == "__main__":
    main()
