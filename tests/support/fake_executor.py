"""A search with scripted measurements and scores, a simulated clock, and no training."""

import math
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field

import numpy as np

from edgenas.core.clock import Clock
from edgenas.core.errors import InfeasibleModelError
from edgenas.core.progress import ProgressReporter
from edgenas.core.records import (
    GpuTiming,
    Latency,
    Measurement,
    MeasurementConditions,
    MemoryUsage,
    Score,
)
from edgenas.execution.jobs import MeasureJob, TrainJob, TrainJobResult, WorkerStatus
from edgenas.execution.queue import JobQueue
from edgenas.runs.directory import RunDirectory
from edgenas.runs.events import BuildCosts, StartEvent
from edgenas.runs.journal import Journal
from edgenas.spaces.edge.space import EdgeSpace
from edgenas.spaces.registry import parse_architecture
from edgenas.tasks.classification.spec import ClassificationSpec
from edgenas.workflows.candidate_training import CandidateTrainer
from edgenas.workflows.job_factory import JobFactory
from edgenas.workflows.recorder import RunRecorder
from edgenas.workflows.search.driver import run_cultural_search
from edgenas.workflows.settings import SearchSettings

TRAIN_COUNT, VAL_COUNT = 20_000, 1000
SPACE = EdgeSpace([(16, 16), (32, 32)], 8)
SPEC = ClassificationSpec(class_count=10)


class FakeTime:
    """A time source that advances only when a job takes time."""

    def __init__(self):
        self.now_s = 1000.0

    def __call__(self):
        return self.now_s


class RecordingProgress(ProgressReporter):
    def __init__(self):
        self.warnings = []

    def show_warning(self, text):
        self.warnings.append(text)


def get_true_latency_ms(architecture):
    """1 ms for each 100,000 weights, plus an overhead."""
    return 0.02 + parse_architecture(architecture).count_weights() / 1e5


def get_true_error(architecture, epochs):
    """Larger networks and longer trainings have lower errors."""
    return 0.05 + 0.6 / (1 + math.sqrt(get_true_latency_ms(architecture)) * (1 + epochs))


@dataclass
class FakeExecutor:
    """Computes each job's result and duration from functions that a test can replace.

    Each of `trainer_count` trainings runs concurrently in simulated time.
    """

    time: FakeTime
    trainer_count: int = 1
    worker_slowdowns: tuple = (1,)
    """Factors on the duration of successive trainings, repeated in a cycle."""
    build_s: float | None = None
    """If set, each timing is a TensorRT build of this duration."""
    get_latency_ms: Callable = lambda job: get_true_latency_ms(job.architecture)
    get_error: Callable = lambda job, epochs: get_true_error(job.architecture, epochs)
    get_ranking_key: Callable = lambda job, error: error
    jobs: list = field(default_factory=list)
    max_concurrent_trainings: int = 0
    _pending: dict = field(default_factory=dict)

    reference_ms, device, can_measure_now = None, "cpu", True

    @property
    def conditions(self):
        runtime = "tensorrt" if self.build_s else "onnxruntime"
        return MeasurementConditions(
            device="fake", runtime=runtime, runtime_version="1", precision="fp32"
        )

    @property
    def train_jobs(self):
        return [job for job in self.jobs if isinstance(job, TrainJob)]

    def run(self, job, callbacks=None):
        return self.wait([self.submit(job, callbacks)], math.inf).result()

    def submit(self, job, callbacks=None):
        self.jobs.append(job)
        future = Future()
        try:
            is_measurement = isinstance(job, MeasureJob)
            outcome, duration_s = self._measure(job) if is_measurement else self._train(job)
        except InfeasibleModelError as error:
            outcome, duration_s = error, 0.1
        self._pending[future] = self.time.now_s + duration_s, outcome, job
        training_count = sum(isinstance(job, TrainJob) for *_, job in self._pending.values())
        self.max_concurrent_trainings = max(self.max_concurrent_trainings, training_count)
        if self.trainer_count == 1:  # like InlineExecutor
            self.wait([future], math.inf)
        return future

    def wait(self, futures, timeout_s):
        if done := next((future for future in futures if future.done()), None):
            return done
        future = min(futures, key=lambda future: self._pending[future][0])
        end_s, outcome, _ = self._pending[future]
        if timeout_s == 0 and end_s > self.time.now_s:
            return None
        del self._pending[future]
        self.time.now_s = max(self.time.now_s, end_s)
        if isinstance(outcome, Exception):
            future.set_exception(outcome)
        else:
            future.set_result(outcome)
        return future

    def get_status(self):
        sizes = dict.fromkeys(("budget_bytes", "limit_bytes", "used_bytes", "peak_bytes"), 2**30)
        return WorkerStatus(MemoryUsage(kind="RAM", **sizes))

    def _measure(self, job):
        latency, duration_s = None, 0.001
        if job.timed:
            ms, gpu = self.get_latency_ms(job), None
            duration_s = self.build_s or (0.5 if job.careful else 0.05)
            if self.build_s:
                gpu = GpuTiming(compute_ms=ms, cuda_graph=True, energy_mj=None, build_s=duration_s)
            latency = Latency(p50=ms, p95=ms, p99=ms, calls=1, gpu=gpu)
        macs = round(1e7 * get_true_latency_ms(job.architecture))
        return Measurement(latency=latency, params=1, macs=macs, stages=[]), duration_s

    def _train(self, job):
        schedule, image_s = job.schedule, 2e-4 * get_true_latency_ms(job.architecture)
        image_s *= self.worker_slowdowns[(len(self.train_jobs) - 1) % len(self.worker_slowdowns)]
        duration_s = schedule.epochs * TRAIN_COUNT * image_s
        if schedule.seconds and (schedule.fill_time or duration_s > schedule.seconds):
            duration_s = schedule.seconds
        epochs = job.previous_epochs + duration_s / image_s / TRAIN_COUNT
        error = self.get_error(job, epochs)
        score = Score(
            error=error,
            standard_error=0.005,
            ranking_key=self.get_ranking_key(job, error),
            loss=1.0,
            images=VAL_COUNT,
            epochs=epochs,
        )
        weights = np.float64(epochs).tobytes()
        result = TrainJobResult(
            score=score, details={}, weights=weights, cost_s=duration_s, seconds_per_image=image_s
        )
        return result, duration_s


class SimulatedSearch:
    """A run in `path`. Creating another on the same path, and running it, is a resume."""

    def __init__(self, path, executor_options=None, **options):
        self.path, self.settings = path, SearchSettings(**options)
        self.executor = FakeExecutor(FakeTime(), **(executor_options or {}))
        self.clock, self.progress = Clock(self.executor.time), RecordingProgress()
        self.clock.limit_s = self.settings.time
        self.on_event = lambda event, state: None
        if not path.exists():
            with RunDirectory.create(path, {}):
                pass
        self.journal = Journal(RunDirectory(path))
        self.state = self.journal.state
        self.clock.set_elapsed_time(self.journal.elapsed_s)

    def run(self):
        executor, directory = self.executor, self.journal.directory
        recorder = RunRecorder(
            self.journal, self.clock, self.progress, executor.get_status, self.on_event
        )
        jobs = JobFactory(SPEC, self.settings, directory, 256, TRAIN_COUNT, VAL_COUNT)
        trainer = CandidateTrainer(recorder, jobs, JobQueue(executor))
        start = self.state.start or recorder.record(self._create_start_event())
        run_cultural_search(recorder, trainer, self.settings, SPACE, start)
        recorder.finish()
        return self

    def list_events(self, event_type, **fields):
        """Return the matching events in the order of their recording."""
        return list(self.journal.find_all(event_type, **fields))[::-1]

    def _create_start_event(self):
        build_s = self.executor.build_s
        return StartEvent(
            task=SPEC.model_dump(),
            conditions=self.executor.conditions,
            reference_ms=None,
            latency_budget_ms=self.settings.latency_budget,
            device="cpu",
            input_sizes=[(32, 32)],
            train_images=TRAIN_COUNT,
            val_images=VAL_COUNT,
            unreadable={},
            space="edge",
            builds=BuildCosts(build_s=build_s, spent_s=0) if build_s else None,
        )
