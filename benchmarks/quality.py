"""Compare searched networks with ResNets, MobileNetV3 and plain networks, all trained alike.

Usage: python benchmarks/quality.py CIFAR10_DIRECTORY WORK_DIRECTORY [--train-on cuda] [--seeds 0 1]

The budgets are 0.06, 0.1 and 0.25 ms on a core that runs ResNet-8 in 0.33 ms, and are scaled to
this machine. Each seed searches at each budget. Every network is trained from scratch for 6 epochs,
and all are then timed in interleaved rounds in bare ONNX Runtime. Results already in WORK_DIRECTORY
are reused.
"""

import argparse
import json
from functools import partial
from pathlib import Path
from typing import NamedTuple

import moocore
import numpy as np
from outside import measure_interleaved_ms, measure_resnet8_ms, run_edgenas
from trials import Trial, load_or_compute, serialize_onnx

from edgenas.spaces.pretrained.backbones import plan_backbone
from edgenas.spaces.registry import parse_architecture

EPOCHS = 6
BUDGETS_MS, REFERENCE_RESNET8_MS = (0.06, 0.1, 0.25), 0.33


def create_resnet(depth, width):
    stages = [
        {"width": width << index, "depth": depth // 6, "block": "residual"}
        | {"downsample": "stride" if index else "none"}
        for index in range(3)
    ]
    return {"stem": {"width": width}, "stages": stages}


def create_plain_network(stem_width, *stages):
    """Return an architecture without residuals. A stage is (width, downsample, depth)."""
    keys = "width", "downsample", "depth"
    return {
        "stem": {"width": stem_width, "stride": 2},
        "stages": [dict(zip(keys, stage, strict=True)) for stage in stages],
    }


class UntrainedBackbone(NamedTuple):
    """The layers of a timm backbone, without its pretrained weights."""

    backbone: str
    input_size: tuple = (32, 32)

    def build(self):
        features = plan_backbone(self.backbone).build()
        features.backbone = None
        return features


STANDARD_NETWORKS = {
    f"ResNet-{depth}, width {width}": create_resnet(depth, width)
    for depth, width in [(8, 16), (14, 16), (20, 16), (8, 32)]
} | {"MobileNetV3-Small": UntrainedBackbone("mobilenetv3_small_100")}
PLAIN_NETWORKS = {
    "Plain 1": create_plain_network(16, (32, "stride", 2), (64, "stride", 2)),
    "Plain 2": create_plain_network(24, (32, "none", 1), (48, "pool", 1), (64, "pool", 2)),
    "Plain 3": create_plain_network(32, (48, "none", 1), (64, "pool", 2), (96, "pool", 1)),
}


def search_architecture(data, run_directory, seed, budget_ms, evaluation_count):
    """Return a search's winner. There is no time limit, which would exclude slow trainings."""
    run_edgenas(
        "search", "--profile", "cpu", "--data", data, "--seed", seed, "--out", run_directory,
        "--latency-budget", budget_ms * measure_resnet8_ms() / REFERENCE_RESNET8_MS,
        "--evaluations", evaluation_count, "--epochs", EPOCHS / 2, "--final-epochs", 0,
    )  # fmt: skip
    return json.loads((run_directory / "genotype.json").read_text())


def search_all_budgets(arguments, seed):
    """Return the winning architectures of one seed, by summary."""
    winners = {}
    for budget_ms in BUDGETS_MS:
        path = arguments.work_directory / f"search-{budget_ms}-{seed}"
        architecture = load_or_compute(
            path,
            partial(
                search_architecture, arguments.data, path, seed, budget_ms, arguments.evaluations
            ),
        )
        winners[parse_architecture(architecture).format_summary()] = architecture
    return winners


def train_and_test(trial, architecture, seed):
    network = trial.create_network(architecture, seed)
    trial.train_network(network, EPOCHS, test_transforms=True, seed=seed)
    return trial.compute_test_accuracy(network)


def measure_accuracies(trial, arguments, name, architecture):
    """Return the test accuracy of each of --trainings trainings."""
    accuracies = [
        load_or_compute(
            arguments.work_directory / f"{name.replace('/', '-')}-{seed}",
            partial(train_and_test, trial, architecture, seed),
        )
        for seed in range(arguments.trainings)
    ]
    return np.array(accuracies)


def format_speedup(winner_points, accuracy, latency_ms):
    """Format the ratio of `latency_ms` to the winners' latency at `accuracy`.

    A point is (accuracy, latency in ms). Log latency is interpolated linearly in accuracy.
    """
    front = moocore.filter_dominated(np.array(winner_points), maximise=[True, False])
    accuracies, latencies_ms = front[front[:, 0].argsort()].T
    ratio = latency_ms / np.exp(np.interp(accuracy, accuracies, np.log(latencies_ms)))
    if accuracy > accuracies[-1]:
        return f"under {ratio:.2f}x"
    return f"over {ratio:.2f}x" if accuracy < accuracies[0] else f"{ratio:.2f}x"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("work_directory", type=Path)
    parser.add_argument("--evaluations", type=int, default=12, help="per search")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0], help="of the searches")
    parser.add_argument("--trainings", type=int, default=1, help="per network")
    parser.add_argument("--train-on", choices=["cpu", "cuda"], default="cpu")
    arguments = parser.parse_args()
    winners_by_seed = {seed: search_all_budgets(arguments, seed) for seed in arguments.seeds}
    all_winners = {
        name: architecture
        for winners in winners_by_seed.values()
        for name, architecture in winners.items()
    }
    architectures = all_winners | PLAIN_NETWORKS | STANDARD_NETWORKS
    trial = Trial(arguments.data, device=arguments.train_on)
    accuracies = {
        name: measure_accuracies(trial, arguments, name, architecture)
        for name, architecture in architectures.items()
    }
    networks = map(trial.task.build_model, architectures.values())
    latencies_ms = measure_interleaved_ms([serialize_onnx(network) for network in networks])
    points = {
        name: (accuracies[name].mean(), latency_ms)
        for name, latency_ms in zip(architectures, latencies_ms, strict=True)
    }
    print("| Network | Test accuracy | Latency, ms | Speed-up of each seed's winners |")
    for name, (accuracy, latency_ms) in points.items():
        if name in all_winners:
            notes = [f"seed {seed}" for seed, winners in winners_by_seed.items() if name in winners]
        else:
            notes = [
                format_speedup([points[winner] for winner in winners], accuracy, latency_ms)
                for winners in winners_by_seed.values()
            ]
        accuracy_text = f"{accuracy:.1%}"
        if arguments.trainings > 1:
            accuracy_text += f" ({accuracies[name].min():.1%} to {accuracies[name].max():.1%})"
        print(f"| {name} | {accuracy_text} | {latency_ms:.3f} | {', '.join(notes)} |")


if __name__ == "__main__":
    main()
