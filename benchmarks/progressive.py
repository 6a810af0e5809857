"""Compare ECoProNAS, P-DARTS and random cells at one small scale, through the command line.

Usage: python benchmarks/progressive.py CIFAR10_DIRECTORY WORK_DIRECTORY

Both searches use their own schedules, with the same images, channels and batch size. Every network
is then trained from scratch in the same way, and tested as an exported file. Random cells have
P-DARTS's size. Runs already in WORK_DIRECTORY are reused.
"""

import argparse
import json
from pathlib import Path

import numpy as np
from outside import run_edgenas

from edgenas.algorithms.darts.config import SUPERNET_CONFIGS
from edgenas.algorithms.darts.derivation import derive_network
from edgenas.algorithms.darts.initial_layout import create_initial_layout
from edgenas.runs.event_log import EventLog

CHANNELS = 8
SEARCH_OPTIONS = [
    "--channels", CHANNELS, "--batch-size", 32, "--max-images", 452, "--final-epochs", 0,
]  # fmt: skip
TRAINING_OPTIONS = ["--max-images", 10_000, "--epochs", 3]
RANDOM_NETWORK_COUNT = 3


def run_or_resume(command, run_directory, data, seed, *options):
    """Run `command`, or resume it if `run_directory` exists, and return the run's events."""
    run_edgenas(
        command, *options, "--profile", "cpu", "--data", data, "--seed", seed,
        "--out", run_directory, "--quiet", *(["--resume"] if run_directory.exists() else []),
    )  # fmt: skip
    return EventLog(run_directory / "events.jsonl").read()


def search_genotype(algorithm, work_directory, data, seed):
    """Return the genotype's path, and the search's minutes and peak GiB as text."""
    run_directory = work_directory / f"{algorithm}-{seed}-search"
    schedule = ["--algorithm", algorithm, "--epochs", SUPERNET_CONFIGS[algorithm].epochs]
    events = run_or_resume("search", run_directory, data, seed, *schedule, *SEARCH_OPTIONS)
    start, end = (event for event in events if event.event in ("supernet", "searched"))
    minutes, peak_gib = (end.elapsed_s - start.elapsed_s) / 60, end.memory.peak_bytes / 2**30
    return run_directory / "genotype.json", f"{minutes:.1f}", f"{peak_gib:.2f}"


def sample_genotype(work_directory, seed):
    """Write a genotype of random cells, and return the same fields as `search_genotype`."""
    config = SUPERNET_CONFIGS["pdarts"].model_copy(update={"channels": CHANNELS})
    layout = create_initial_layout(config, (32, 32), config.cells)
    scores = np.random.default_rng(seed).random(np.shape(layout.live))
    path = work_directory / f"random-{seed}.json"
    path.write_text(derive_network(layout, scores, config.max_skips).model_dump_json())
    return path, "0", "-"


def measure_test_error(genotype_path, run_directory, data, seed):
    run_or_resume("train", run_directory, data, seed, genotype_path, *TRAINING_OPTIONS)
    if not (run_directory / "bundle").exists():
        run_edgenas("export", run_directory, "--quiet")
    return 1 - json.loads((run_directory / "bundle/report.json").read_text())["test_accuracy"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("work_directory", type=Path)
    parser.add_argument("--seeds", type=int, default=1, help="the number of seeds per search")
    parser.add_argument("--only", nargs="+", default=["ecopronas", "pdarts", "random"])
    arguments = parser.parse_args()
    work_directory, data = arguments.work_directory, arguments.data
    work_directory.mkdir(parents=True, exist_ok=True)
    print("Method | Seed | Search, min | Peak, GiB | Test error | Latency, ms | Parameters")
    for name in arguments.only:
        for seed in range(RANDOM_NETWORK_COUNT if name == "random" else arguments.seeds):
            if name == "random":
                genotype_path, *costs = sample_genotype(work_directory, seed)
            else:
                genotype_path, *costs = search_genotype(name, work_directory, data, seed)
            run_directory = work_directory / f"{name}-{seed}-trained"
            error = measure_test_error(genotype_path, run_directory, data, seed)
            report = json.loads(run_edgenas("measure", genotype_path, "--profile", "cpu", "--json"))
            results = f"{error:.1%}", f"{report['latency_ms']['p50']:.2f}", report["params"]
            print(name, seed, *costs, *results, sep=" | ", flush=True)


if __name__ == "__main__":
    main()
