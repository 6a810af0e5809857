"""The default executor: one job at a time, in this process. A cluster's workers use it too."""

from collections.abc import Collection, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from edgenas.core.errors import InfeasibleModelError
from edgenas.core.records import Architecture, Latency
from edgenas.data.cache import ExampleSource
from edgenas.data.loader import BatchLoader
from edgenas.device.detection import Machine
from edgenas.device.guard import GuardSettings
from edgenas.execution.job_measurement import measure_network
from edgenas.execution.job_trainer import JobTrainer
from edgenas.execution.jobs import Job, MeasureJob, ResultT, SupernetJob, TrainJob, WorkerStatus
from edgenas.measurement.backend import BenchmarkModel
from edgenas.measurement.meter import LatencyMeter
from edgenas.onnx_graph.precision import convert_precision
from edgenas.training.step.guards import MemoryGuards, create_memory_guards
from edgenas.training.step.plan import PlanRules
from edgenas.training.trainer import TrainingCallbacks, TrainingResources

_MAX_EARLIER_LATENCIES = 150
# The libraries that the first training loads, plus the memory of a small training.
_MIN_AVAILABLE_BYTES = 256 * 2**20


@contextmanager
def create_training_resources(
    rules: PlanRules, machine: Machine, settings: GuardSettings
) -> Iterator[tuple[MemoryGuards, TrainingResources]]:
    """Set up this process's memory guards and batch loader for `rules.device`."""
    loader = BatchLoader(torch.device(rules.device))
    with create_memory_guards(rules.device, machine.is_jetson, settings) as guards:
        guards.training.require_memory(_MIN_AVAILABLE_BYTES, "With torch loaded, edgenas")
        with guards.training.register_cache(loader.release):
            yield guards, TrainingResources(rules, guards.training, loader)


class InlineExecutor:
    """An Executor whose `submit` runs the job and returns a completed future."""

    trainer_count = 1
    can_measure_now = True

    def __init__(
        self, meter: LatencyMeter, guards: MemoryGuards, resources: TrainingResources
    ) -> None:
        self._meter, self._guards, self._resources = meter, guards, resources
        self.conditions, self.reference_ms = meter.conditions, meter.reference_ms
        self.device: str = resources.rules.device

    def list_earlier_latencies(self) -> list[tuple[Architecture, float]]:
        return self._meter.cache.list_architecture_latencies(self.reference_ms)[
            -_MAX_EARLIER_LATENCIES:
        ]

    def set_images(self, images: ExampleSource) -> None:
        self._trainer = JobTrainer(self._guards.host, self._resources, images)

    def run(self, job: Job[ResultT], callbacks: TrainingCallbacks | None = None) -> ResultT:
        result: Any
        if isinstance(job, MeasureJob):
            time_model = partial(self._time_model, careful=job.careful) if job.timed else None
            result = measure_network(job, self._guards.host, time_model)
        else:
            assert isinstance(job, TrainJob | SupernetJob)
            result = self._trainer.run(job, callbacks or TrainingCallbacks())
        return result

    def submit(
        self, job: Job[ResultT], callbacks: TrainingCallbacks | None = None
    ) -> "Future[ResultT]":
        future: Future[ResultT] = Future()
        try:
            future.set_result(self.run(job, callbacks))
        except InfeasibleModelError as error:
            # A copy, because the traceback references the network and would retain its memory.
            future.set_exception(type(error)(str(error)))
        return future

    def wait(
        self, futures: Collection["Future[ResultT]"], timeout_s: float
    ) -> "Future[ResultT] | None":
        return next(iter(futures), None)

    def get_status(self) -> WorkerStatus:
        return WorkerStatus(self._resources.guard.get_memory_usage())

    def _time_model(self, fp32: BenchmarkModel, careful: bool) -> Latency:
        runs_on_host = self.conditions.runtime == "onnxruntime"
        guard = self._guards.host if runs_on_host else self._guards.training
        model = fp32._replace(model=convert_precision(fp32.model, self.conditions.precision))
        return self._meter.measure(model, guard, careful=careful)
