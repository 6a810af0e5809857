"""Compare a search's test accuracy with that of tuners that get twice the time.

Usage: python benchmarks/main_job.py CIFAR10_DIRECTORY WORK_DIRECTORY

The latency budget is half of ResNet-8's latency. edgenas runs as a command with an empty cache, so
its time includes startup and decoding; the tuners' time does not. All winners and ResNet-8 are then
timed in interleaved rounds in bare ONNX Runtime. Results already in WORK_DIRECTORY are reused.
"""

import argparse
import json
import os
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from outside import RESNET8, measure_interleaved_ms, measure_resnet8_ms, run_edgenas
from trials import Trial, load_or_compute, serialize_onnx
from tuners import TUNERS, run_tuner

from edgenas.spaces.registry import parse_architecture
from edgenas.tasks.classification.spec import ClassificationSpec
from edgenas.tasks.classification.task import ClassificationTask


def evaluate_search(data, run_directory, budget_ms, duration_s, seed):
    run_edgenas(
        "search", "--profile", "cpu", "--data", data, "--latency-budget", budget_ms,
        "--time", f"{duration_s}s", "--seed", seed, "--out", run_directory,
    )  # fmt: skip
    events = list(map(json.loads, (run_directory / "events.jsonl").read_text().splitlines()))
    run_edgenas("export", run_directory)
    kinds = [event["event"] for event in events]
    start, end = kinds.index("ladder"), kinds.index("explored")
    exploration_s = events[end]["elapsed_s"] - events[start]["elapsed_s"]
    overhead_s = exploration_s - sum(event.get("cost_s", 0) for event in events[start:end])
    total_s = events[-1]["elapsed_s"]
    return {
        "architecture": json.loads((run_directory / "genotype.json").read_text()),
        "accuracy": json.loads((run_directory / "bundle/report.json").read_text())["test_accuracy"],
        "trained": kinds.count("candidate"),
        "note": f"{overhead_s / total_s:.1%} of {total_s:.0f} s between measurements and trainings",
    }


def evaluate_tuner(name, data, budget_ms, duration_s, seed):
    trial = Trial(data, seed)
    network, architecture, trained_count = run_tuner(name, trial, budget_ms, duration_s, seed)
    accuracy = trial.compute_test_accuracy(network)
    return {"architecture": architecture, "accuracy": accuracy, "trained": trained_count}


def evaluate_method(name, data, run_directory, search_s, seed):
    """Return the winner's architecture, its test accuracy, and the number of networks trained."""
    budget_ms = measure_resnet8_ms() / 2
    if name == "edgenas":
        return evaluate_search(data, run_directory, budget_ms, search_s, seed)
    return evaluate_tuner(name, data, budget_ms, 2 * search_s, seed)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("work_directory", type=Path)
    parser.add_argument("--seconds", type=float, default=300, help="edgenas's time limit")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--tuners", nargs="*", default=list(TUNERS), choices=list(TUNERS))
    arguments = parser.parse_args()
    methods, results = ["edgenas", *arguments.tuners], {}
    # Seeds are the outer loop, so that a temporary slowdown does not affect only one method.
    for seed in arguments.seeds:
        for name in methods:
            with tempfile.TemporaryDirectory() as os.environ["EDGENAS_CACHE"]:
                path = arguments.work_directory / f"{name}-{seed}"
                results[name, seed] = load_or_compute(
                    path,
                    partial(evaluate_method, name, arguments.data, path, arguments.seconds, seed),
                )
    architectures = [result["architecture"] for result in results.values()]
    architectures.append(json.loads(RESNET8.read_text()))
    task = ClassificationTask(ClassificationSpec(class_count=10))
    models = [serialize_onnx(task.build_model(architecture)) for architecture in architectures]
    *latencies_ms, resnet8_ms = measure_interleaved_ms(models)
    print("| Method | Seed | Winner | Test accuracy | Of ResNet-8's latency | Networks trained |")
    for ((name, seed), result), latency_ms in zip(results.items(), latencies_ms, strict=True):
        print(
            f"| {name} | {seed} | {parse_architecture(result['architecture']).format_summary()} | "
            f"{result['accuracy']:.1%} | {latency_ms / resnet8_ms:.2f} | {result['trained']} |",
            result.get("note", ""),
        )
    for name in methods:
        mean_accuracy = np.mean([results[name, seed]["accuracy"] for seed in arguments.seeds])
        print(f"{name}: {mean_accuracy:.2%}")


if __name__ == "__main__":
    main()
