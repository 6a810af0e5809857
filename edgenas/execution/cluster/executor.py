"""The Executor that runs jobs on a cluster's workers."""

from collections.abc import Collection
from concurrent.futures import Future
from functools import partial
from typing import Any

from edgenas.core.records import Architecture, ImageSize
from edgenas.data.cache import ExampleSource
from edgenas.device.guard import MemoryGuard
from edgenas.device.profiles import LatencySettings
from edgenas.execution.cluster.dispatcher import Dispatcher, UpdateCallback
from edgenas.execution.cluster.example_transfer import serialize_examples
from edgenas.execution.cluster.messages import (
    CheckpointUpdate,
    EpochUpdate,
    MeasureRequest,
    PlanUpdate,
    ProgressUpdate,
    TargetInfo,
    TrainRequest,
    WorkerRequest,
    WorkerUpdate,
)
from edgenas.execution.cluster.roles import TRAIN_RESOURCE
from edgenas.execution.cluster.transport.file_transfer import read_file_chunks
from edgenas.execution.job_measurement import measure_network
from edgenas.execution.jobs import Job, MeasureJob, ResultT, SupernetJob, TrainJob, WorkerStatus
from edgenas.spaces.registry import parse_architecture
from edgenas.training.trainer import TrainingCallbacks


class ClusterExecutor:
    """Implements jobs.Executor: trains on any trainer, and measures on the dispatcher's target."""

    device = "cluster"

    def __init__(
        self,
        dispatcher: Dispatcher,
        latency_settings: LatencySettings,
        reference_ms: float | None,
        guard: MemoryGuard,
    ) -> None:
        """Query the target's conditions. `reference_ms` is the run's, or None for a new run."""
        self._dispatcher, self._latency_settings, self._guard = dispatcher, latency_settings, guard
        info: TargetInfo = dispatcher.run(MeasureRequest(None, latency_settings, reference_ms))
        self.conditions, self.reference_ms = info.conditions, info.reference_ms
        self._earlier_latencies = info.earlier_latencies
        self._reported_source = dispatcher.last_source
        self._example_digests: dict[ImageSize, str] = {}
        self._backbone_digests: dict[str, str] = {}

    @property
    def trainer_count(self) -> int:
        return max(self._dispatcher.count_workers(TRAIN_RESOURCE), 1)

    @property
    def can_measure_now(self) -> bool:
        resource = self._dispatcher.target.measure_resource
        return self._dispatcher.count_workers(resource, only_idle=True) > 0

    def list_earlier_latencies(self) -> list[tuple[Architecture, float]]:
        return self._earlier_latencies

    def set_images(self, images: ExampleSource) -> None:
        self._images = images
        self._example_digests.clear()

    def run(self, job: Job[ResultT], callbacks: TrainingCallbacks | None = None) -> ResultT:
        result: Any
        if isinstance(job, MeasureJob) and not job.timed:  # counting needs no target
            result = measure_network(job, self._guard)
        else:
            result = self._dispatcher.run(self._create_request(job), _bind_callbacks(callbacks))
        return result

    def submit(
        self, job: Job[ResultT], callbacks: TrainingCallbacks | None = None
    ) -> "Future[ResultT]":
        return self._dispatcher.submit(self._create_request(job), _bind_callbacks(callbacks))

    def wait(
        self, futures: Collection["Future[ResultT]"], timeout_s: float
    ) -> "Future[ResultT] | None":
        return self._dispatcher.wait(futures, timeout_s)

    def get_status(self) -> WorkerStatus:
        """Return the last sender's memory, and its name if it has replied since the last call."""
        source = self._dispatcher.last_source
        assert source is not None, "the target has replied to __init__"
        is_new, self._reported_source = source is not self._reported_source, source
        return WorkerStatus(source.memory, source.worker if is_new else None)

    def _create_request(self, job: Job[Any]) -> WorkerRequest:
        if isinstance(job, MeasureJob):
            return MeasureRequest(job, self._latency_settings, self.reference_ms)
        if isinstance(job, SupernetJob):
            return TrainRequest(job, self._register_examples([job.setup.input_size]))
        assert isinstance(job, TrainJob)
        sizes = [parse_architecture(job.architecture).input_size]
        if job.teacher:
            sizes.append(parse_architecture(job.teacher.architecture).input_size)
        backbone = None if job.initial_weights else job.architecture.get("backbone")
        backbone_digest = self._register_backbone(backbone) if backbone else None
        return TrainRequest(job, self._register_examples(sizes), backbone_digest)

    def _register_examples(self, sizes: list[ImageSize]) -> dict[ImageSize, str]:
        """Make the examples at `sizes` available to workers, and return their digests."""
        for size in sizes:
            if size not in self._example_digests:
                read_chunks = partial(serialize_examples, self._images, size)
                digest = self._dispatcher.connection.register_artifact(read_chunks)
                self._example_digests[size] = digest
        return {size: self._example_digests[size] for size in sizes}

    def _register_backbone(self, backbone: str) -> str:
        """Return the digest of the weights file. A worker may have neither it nor the model hub."""
        from edgenas.spaces.pretrained.backbones import get_weights_path  # timm is slow to import

        if backbone not in self._backbone_digests:
            read_chunks = partial(read_file_chunks, get_weights_path(backbone))
            digest = self._dispatcher.connection.register_artifact(read_chunks)
            self._backbone_digests[backbone] = digest
        return self._backbone_digests[backbone]


def _bind_callbacks(callbacks: TrainingCallbacks | None) -> UpdateCallback | None:
    return partial(_forward_update, callbacks) if callbacks else None


def _forward_update(callbacks: TrainingCallbacks, update: WorkerUpdate) -> None:
    match update:
        case ProgressUpdate(fraction):
            callbacks.on_step(fraction)
        case EpochUpdate(epoch_report):
            callbacks.on_epoch(epoch_report)
        case PlanUpdate(plan_report):
            callbacks.on_plan(plan_report)
        case CheckpointUpdate(checkpoint):
            callbacks.on_checkpoint(checkpoint)
