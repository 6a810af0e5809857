"""Simulate a search at the jetson-agx defaults on the CPU, charging a build for each measurement.

Usage: python benchmarks/builds.py [--data IMAGE_DIRECTORY] [--latency-budget 0.05] [--seeds 0 1 2]

Latencies are measured in ONNX Runtime. The clock is simulated: each measurement adds --build-s, and
all other time is multiplied by --speed.
"""

import argparse
import os
import tempfile
import time
from functools import partial
from pathlib import Path
from unittest import mock

import edgenas
from edgenas.core.clock import Clock
from edgenas.core.records import GpuTiming
from edgenas.device.detection import Machine
from edgenas.device.profiles import load_profile
from edgenas.measurement.backends.onnxruntime import OnnxRuntimeBackend
from edgenas.measurement.board_monitor import BoardMonitor
from edgenas.report.summary import summarize_run
from edgenas.runs.directory import RunDirectory
from edgenas.training.step.plan import PlanRules

BOARD = Machine(cpu="simulated", is_jetson=True, compatible=("nvidia,p3701-0005",))


class SimulatedClock:
    """Advances `speed` times as fast as real time, except in calls that have a fixed duration."""

    def __init__(self, speed):
        self.charged_s, self._speed, self._excluded_s = 0.0, speed, 0.0

    def get_time_s(self):
        return self._speed * (time.perf_counter() - self._excluded_s) + self.charged_s

    def call_with_duration(self, duration_s, function):
        """Return `function()`, and advance the clock by exactly `duration_s`."""
        start_s = time.perf_counter()
        result = function()
        self._excluded_s += time.perf_counter() - start_s
        self.charged_s += duration_s
        return result


class SlowBuildBackend:
    """An ONNX Runtime backend that reports itself as TensorRT, and takes `build_s` to measure."""

    def __init__(self, settings, progress, clock, build_s):
        monitor = BoardMonitor(Machine("CPU"), progress, uses_gpu=False)
        self._backend = OnnxRuntimeBackend("CPU", settings, monitor)
        self.conditions = self._backend.conditions.model_copy(update={"runtime": "tensorrt"})
        self._clock, self._build_s = clock, build_s

    def calibrate(self):
        return self._clock.call_with_duration(0, self._backend.calibrate)

    def measure_latency(self, *arguments, careful):
        measure = partial(self._backend.measure_latency, *arguments, careful=careful)
        latency = self._clock.call_with_duration(self._build_s, measure)
        gpu = GpuTiming(compute_ms=0, cuda_graph=False, energy_mj=None, build_s=self._build_s)
        return latency.model_copy(update={"gpu": gpu})


def run_simulated_search(arguments, seed, run_directory):
    """Return the run, its simulated duration, and the seconds of that spent in builds."""
    clock = SimulatedClock(arguments.speed)

    def create_backend(settings, machine, progress):
        return SlowBuildBackend(settings, progress, clock, arguments.build_s)

    with (
        # A Clock binds its default time function on import, so it needs its own patch.
        mock.patch("edgenas.api.search.Clock", partial(Clock, clock.get_time_s)),
        mock.patch("edgenas.workflows.executors.create_backend", create_backend),
        mock.patch("edgenas.workflows.resources.detect_machine", lambda: BOARD),
        mock.patch("edgenas.workflows.lifecycle.detect_machine", lambda: BOARD),
        mock.patch("edgenas.training.step.plan.create_plan_rules", lambda *_: PlanRules()),
        mock.patch("time.monotonic", clock.get_time_s),
    ):
        start_s = clock.get_time_s()
        options = {"data": arguments.data, "latency_budget": arguments.latency_budget, "seed": seed}
        run = edgenas.search(profile="jetson-agx", out=run_directory, quiet=True, **options)
        return run, clock.get_time_s() - start_s, clock.charged_s


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="sample")
    parser.add_argument("--latency-budget", type=float, default=0.05)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--build-s", type=float, default=45)
    parser.add_argument("--speed", type=float, default=15)
    parser.add_argument("--keep-cache", action="store_true", help="later seeds reuse measurements")
    parser.add_argument("--out", type=Path, help="a directory in which to keep the runs")
    arguments = parser.parse_args()
    print(
        "| Seed | Of --time | Builds | Building | Trained | Winner, ms | Accuracy | Model's error |"
    )
    print("|---" * 8 + "|")
    with tempfile.TemporaryDirectory() as temporary_directory:
        for seed in arguments.seeds:
            cache_index = 0 if arguments.keep_cache else seed
            os.environ["EDGENAS_CACHE"] = f"{temporary_directory}/cache{cache_index}"
            run_directory = Path(arguments.out or temporary_directory, str(seed))
            run, total_s, building_s = run_simulated_search(arguments, seed, run_directory)
            limit_s = RunDirectory(run.path).header["request"]["settings"]["time"]
            assert limit_s in dict(load_profile("jetson-agx").search).values()
            latency_model = summarize_run(run.state)["search"]["latency_model"]
            print(
                f"| {seed} | {total_s / limit_s:.1%} | {building_s / arguments.build_s:.0f} "
                f"| {building_s / limit_s:.0%} | {len(run.candidates)} "
                f"| {run.winner.latency.p50:.3f} | {1 - run.winner.score.error:.1%} "
                f"| {latency_model['median_error']:.1%} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
