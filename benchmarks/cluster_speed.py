"""Evaluations per minute with one and with two single-thread workers, and with no cluster.

All processes share this machine, where a measurement would wait for the other worker's training.
Latencies are therefore computed from the multiply-add count. Everything else is real.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
from contextlib import nullcontext
from pathlib import Path
from typing import NamedTuple

from outside import RESNET8

from edgenas.runs.directory import RunDirectory
from edgenas.runs.events import CandidateEvent, ExploredEvent, HalvingScheduleEvent, TrainedEvent

_FIXED_ARCHITECTURE = {
    "input_size": [32, 32],
    "stem": {"width": 32, "stride": 2},
    "stages": [{"width": width, "downsample": "pool", "depth": 2} for width in (48, 64)],
}


class SearchThroughput(NamedTuple):
    """Averages over a search's exploration."""

    evaluations_per_minute: float
    busy_trainers: float
    macs: float


def run_patched_cli(equal_work):
    """Run the command line with computed latencies. This is every subprocess's entry point.

    With `equal_work`, every evaluation trains one architecture. Otherwise each search proposes
    different networks, whose training costs differ.
    """
    from edgenas.cli.main import run_as_process
    from edgenas.core.records import Latency
    from edgenas.execution.cluster import request_handler
    from edgenas.measurement.meter import LatencyMeter
    from edgenas.onnx_graph.analysis import count_macs_by_node
    from edgenas.workflows.candidate_training import CandidateTrainer

    original_submit = CandidateTrainer.submit

    def compute_latency(meter, benchmark_model, guard, careful=False):
        latency_ms = 0.02 + sum(count_macs_by_node(benchmark_model.model).values()) / 4e7
        return Latency(p50=latency_ms, p95=latency_ms, p99=latency_ms, calls=1)

    def submit_fixed_architecture(trainer, request, *arguments, **options):
        request = request._replace(architecture=_FIXED_ARCHITECTURE)
        original_submit(trainer, request, *arguments, **options)

    LatencyMeter.measure = compute_latency
    request_handler.acquire_host_lock = lambda exclusive: nullcontext()
    if equal_work:
        CandidateTrainer.submit = submit_fixed_architecture
    run_as_process()


def start_command(*arguments, equal_work=False):
    script = (
        f"import sys; sys.path.insert(0, {str(Path(__file__).parent)!r}); "
        f"from cluster_speed import run_patched_cli; run_patched_cli({equal_work})"
    )
    command = [sys.executable, "-c", script, *map(str, arguments)]
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True)


def read_events(run_directory, event_type):
    events = RunDirectory(Path(run_directory)).log.read()
    return [event for event in events if isinstance(event, event_type)]


def measure_search(arguments, worker_count, seed):
    """Return the throughput of one search on `worker_count` trainers, or on no cluster for 0."""
    processes, cluster_options = [], []
    try:
        if worker_count:
            processes.append(start_command("cluster", "scheduler", "--listen", "localhost:0"))
            address = processes[0].stdout.readline().split()[-1]
            cluster_options = ["--cluster", address]
            for role in ["measure"] + ["train"] * worker_count:
                processes.append(
                    start_command("cluster", "worker", address, "--role", role, "--profile", "cpu")
                )
            assert all(worker.stdout.readline() for worker in processes[1:])
        with tempfile.TemporaryDirectory() as run_directory:
            start_command(
                "search", "--profile", "cpu", "--data", arguments.data, "--space", "edge",
                "--max-images", 4000, "--epochs", 0.58, "--final-epochs", 0, "--seed", seed,
                "--evaluations", arguments.evaluations,
                "--latency-budget", arguments.latency_budget,
                "--out", run_directory, "--quiet", *cluster_options,
                equal_work=arguments.equal_work,
            ).communicate()  # fmt: skip
            candidates = read_events(run_directory, CandidateEvent)
            start_s = read_events(run_directory, HalvingScheduleEvent)[-1].elapsed_s
            exploration_s = read_events(run_directory, ExploredEvent)[-1].elapsed_s - start_s
    finally:
        for process in processes:
            process.kill()
    return SearchThroughput(
        evaluations_per_minute=60 * len(candidates) / exploration_s,
        busy_trainers=sum(candidate.cost_s for candidate in candidates) / exploration_s,
        macs=statistics.mean(candidate.macs for candidate in candidates),
    )


def measure_images_per_s(data, process_count):
    """Return the total speed of `process_count` concurrent local trainings of ResNet-8."""
    options = "--profile", "cpu", "--data", data, "--max-images", 4000, "--epochs", 0.6, "--quiet"
    with tempfile.TemporaryDirectory() as temporary:
        runs = [Path(temporary, str(index)) for index in range(process_count)]
        for process in [start_command("train", RESNET8, *options, "--out", run) for run in runs]:
            process.communicate()
        return sum(1 / read_events(run, TrainedEvent)[-1].seconds_per_image for run in runs)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--evaluations", type=int, default=30)
    parser.add_argument("--latency-budget", type=float, default=0.2)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--workers", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument(
        "--equal-work", action="store_true", help="train the same network in every evaluation"
    )
    arguments = parser.parse_args()
    speedup = measure_images_per_s(arguments.data, 2) / measure_images_per_s(arguments.data, 1)
    print(f"With no cluster, two concurrent trainings have {speedup:.2f}x the speed of one.")
    rates_by_worker_count = {worker_count: [] for worker_count in arguments.workers}
    for seed in range(arguments.seeds):
        for worker_count, rates in rates_by_worker_count.items():
            rate, busy_trainers, macs = measure_search(arguments, worker_count, seed)
            rates.append(rate)
            print(
                f"seed {seed}, {worker_count} workers: {rate:.1f} per minute, "
                f"{busy_trainers:.2f} busy, {macs / 1e6:.1f}M multiply-adds",
                flush=True,
            )
    for worker_count, rates in rates_by_worker_count.items():
        mean_rate = statistics.mean(rates)
        ratio = mean_rate / statistics.mean(rates_by_worker_count[1])
        print(f"{worker_count} workers: {mean_rate:.1f} per minute, {ratio:.2f}x one worker")


if __name__ == "__main__":
    main()
