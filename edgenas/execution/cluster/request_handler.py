"""A worker's side: running each request as a local command would, under the worker's guards."""

import time

from edgenas.algorithms.darts.records import SupernetResult
from edgenas.core.errors import DeviceStateError
from edgenas.core.progress import ProgressReporter
from edgenas.core.records import Measurement
from edgenas.device.detection import Machine
from edgenas.device.guard import MemoryGuard
from edgenas.device.profiles import LatencySettings
from edgenas.execution.cluster.example_transfer import ReceivedExamples
from edgenas.execution.cluster.host_lock import acquire_host_lock
from edgenas.execution.cluster.messages import (
    CheckpointUpdate,
    EpochUpdate,
    ExportRequest,
    MeasureRequest,
    PlanUpdate,
    ProgressUpdate,
    StageUpdate,
    TargetInfo,
    TrainRequest,
    WarningUpdate,
    WorkerReply,
    WorkerRequest,
    WorkerUpdate,
)
from edgenas.execution.cluster.roles import WorkerCapabilities
from edgenas.execution.cluster.transport.tasks import Channel
from edgenas.execution.inline import InlineExecutor
from edgenas.execution.job_trainer import JobTrainer
from edgenas.execution.jobs import TrainJob, TrainJobResult
from edgenas.exporting.exporter import export_bundle
from edgenas.exporting.job import ExportResult
from edgenas.measurement.backend import Backend
from edgenas.measurement.factory import create_backend
from edgenas.measurement.meter import LatencyMeter
from edgenas.training.step.guards import MemoryGuards
from edgenas.training.trainer import TrainingCallbacks, TrainingResources

_MIN_PROGRESS_INTERVAL_S = 0.5


class RequestHandler:
    """Runs requests one at a time. Examples and backends are cached for one coordinator."""

    def __init__(
        self,
        capabilities: WorkerCapabilities,
        machine: Machine,
        guards: MemoryGuards,
        resources: TrainingResources,
    ) -> None:
        self._capabilities, self._machine = capabilities, machine
        self._guards, self._resources = guards, resources
        self._coordinator_id: str | None = None
        self._examples = ReceivedExamples()
        self._backends: dict[str, Backend] = {}
        self._meters: dict[str, LatencyMeter] = {}
        # Creating the trainer loads much of torch, so it happens before the first job is timed.
        self._trainer: JobTrainer | None = None
        if capabilities.role != "measure":
            self._trainer = JobTrainer(guards.host, resources, self._examples)

    def handle_request(self, request: WorkerRequest, channel: Channel) -> WorkerReply:
        """Run `request`, sending updates through `channel`, and return its result."""
        if channel.coordinator_id != self._coordinator_id:
            self._clear_caches()
            self._coordinator_id = channel.coordinator_id
        result: object
        match request:
            case TrainRequest():
                result = self._run_training(request, channel)
            case MeasureRequest():
                result = self._run_measurement(request)
            case ExportRequest():
                result = self._run_export(request, channel)
        return WorkerReply(result, self._guards.training.get_memory_usage())

    def _clear_caches(self) -> None:
        self._guards.training.release_caches()
        self._examples.clear()
        self._backends.clear()
        self._meters.clear()

    def _run_training(
        self, request: TrainRequest, channel: Channel
    ) -> TrainJobResult | SupernetResult:
        assert self._trainer is not None, "only a worker that trains has the train resources"
        for size, digest in request.example_digests.items():
            self._examples.add_artifact(size, channel.fetch_artifact(digest))
        job = request.job
        if request.backbone_digest and isinstance(job, TrainJob):
            (weights_path,) = channel.fetch_artifact(request.backbone_digest).iterdir()
            backbone_name = job.architecture["backbone"].partition("=")[0]
            architecture = job.architecture | {"backbone": f"{backbone_name}={weights_path}"}
            job = job.model_copy(update={"architecture": architecture})
        progress = _RemoteProgress(channel, self._guards.training)
        callbacks = TrainingCallbacks(
            on_step=progress.set_progress,
            on_epoch=lambda report: progress.send_update(EpochUpdate(report)),
            on_plan=lambda report: progress.send_update(PlanUpdate(report)),
            on_checkpoint=lambda checkpoint: progress.send_update(CheckpointUpdate(checkpoint)),
        )
        with acquire_host_lock(exclusive=False):
            return self._trainer.run(job, callbacks)

    def _run_measurement(self, request: MeasureRequest) -> Measurement | TargetInfo:
        with acquire_host_lock(exclusive=True):
            backend = self._get_backend(request.settings)
            if (key := request.settings.model_dump_json()) not in self._meters:
                self._meters[key] = LatencyMeter(backend, request.reference_ms)
            executor = InlineExecutor(self._meters[key], self._guards, self._resources)
            if request.job is None:
                latencies = executor.list_earlier_latencies()
                return TargetInfo(executor.conditions, executor.reference_ms, latencies)
            return executor.run(request.job)

    def _run_export(self, request: ExportRequest, channel: Channel) -> ExportResult:
        root = channel.fetch_artifact(request.dataset_digest)
        dataset = request.job.dataset.model_copy(update={"root": str(root)})
        job = request.job._replace(dataset=dataset)
        progress = _RemoteProgress(channel, self._guards.training)
        with acquire_host_lock(exclusive=True):
            return export_bundle(job, self._get_backend(job.latency), self._guards.host, progress)

    def _get_backend(self, settings: LatencySettings) -> Backend:
        """Return the backend for `settings`. Raises DeviceStateError if the power mode changed."""
        if (key := settings.model_dump_json()) not in self._backends:
            self._backends[key] = create_backend(settings, self._machine, ProgressReporter())
        backend, announced = self._backends[key], self._capabilities.conditions
        assert announced is not None, "only a worker that measures has a measure resource"
        power_mode = backend.conditions.power_mode
        if settings.runtime == announced.runtime and power_mode != announced.power_mode:
            raise DeviceStateError(
                f"The power mode was {announced.power_mode} when this worker joined, and is now "
                f"{power_mode}. Restore it with nvpmodel, and start the worker again."
            )
        return backend


class _RemoteProgress(ProgressReporter):
    """Sends a request's updates to its coordinator, each with the memory usage of `guard`."""

    def __init__(self, channel: Channel, guard: MemoryGuard) -> None:
        self._channel, self._guard = channel, guard
        self._progress_sent_at_s = time.monotonic()

    def send_update(self, update: WorkerUpdate) -> None:
        self._channel.send_update(WorkerReply(update, self._guard.get_memory_usage()))

    def start_stage(self, name: str) -> None:
        self.send_update(StageUpdate(name))

    def set_progress(self, fraction: float) -> None:
        if time.monotonic() - self._progress_sent_at_s > _MIN_PROGRESS_INTERVAL_S:
            self._progress_sent_at_s = time.monotonic()
            self.send_update(ProgressUpdate(fraction))

    def show_warning(self, text: str) -> None:
        self.send_update(WarningUpdate(text))
