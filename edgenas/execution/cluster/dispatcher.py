"""Running requests on a cluster's workers, and resubmitting those whose worker is lost."""

import math
import time
from collections.abc import Callable, Collection
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from edgenas.core.clock import Clock
from edgenas.core.progress import ProgressReporter
from edgenas.core.records import MemoryUsage
from edgenas.device.guard import InsufficientMemoryError
from edgenas.execution.cluster.messages import (
    CheckpointUpdate,
    TrainRequest,
    WorkerReply,
    WorkerRequest,
    WorkerUpdate,
)
from edgenas.execution.cluster.roles import (
    DEVICE_TRAIN_RESOURCES,
    TRAIN_RESOURCE,
    Role,
    TargetSelector,
    WorkerCapabilities,
)
from edgenas.execution.cluster.transport.protocol import Message, MessageKind, WorkerInfo

if TYPE_CHECKING:
    from edgenas.execution.cluster.transport.connection import Connection

UpdateCallback = Callable[[WorkerUpdate], None]

_POLL_INTERVAL_S = 0.5
_MAX_LOST_WORKERS = 3
# Applies from a job's second lost worker, since the kernel may have killed both for their memory.
_REDUCED_MEMORY_FRACTION = 0.6


class ReplySource(NamedTuple):
    """The sender of a reply."""

    worker: str
    memory: MemoryUsage


@dataclass
class _PendingRequest:
    request: WorkerRequest
    on_update: UpdateCallback | None
    prefer_fastest: bool
    future: "Future[Any]" = field(default_factory=Future)
    resource: str = ""
    worker: str | None = None
    """None until a worker starts the request."""
    lost_worker_count: int = 0
    """The workers that were lost while running the request, since its last checkpoint."""

    def update_train_job(self, **fields: Any) -> None:
        """Set `fields` in the job that a resubmission sends, if the request is a training."""
        if isinstance(self.request, TrainRequest):
            self.request = self.request._replace(job=self.request.job.model_copy(update=fields))


class Dispatcher:
    """Routes requests to workers. Messages are handled inside `wait`, on the caller's thread."""

    def __init__(
        self,
        connection: "Connection",
        selector: TargetSelector,
        clock: Clock,
        progress: ProgressReporter,
        poll_interval_s: float = _POLL_INTERVAL_S,
    ) -> None:
        """Wait, with `clock` paused, until a worker matches `selector`."""
        self.connection, self._clock, self._progress = connection, clock, progress
        self._poll_interval_s = poll_interval_s
        self._pending: dict[str, _PendingRequest] = {}
        self._result_sources: dict[Future[Any], ReplySource] = {}
        self._workers: list[WorkerInfo] = []
        self._workers_listed_at_s = -math.inf
        self._reported_requirement: str | None = None
        self.last_source: ReplySource | None = None
        """The sender of the last update, or of the last result that `wait` returned."""
        self.target = self._wait_for_target(selector)

    def count_workers(self, resource: str, *, only_idle: bool = False) -> int:
        """Return the number of workers that have `resource`."""
        busy_names = {pending.worker for pending in self._pending.values()} if only_idle else set()
        return sum(
            resource in worker.resources and worker.name not in busy_names
            for worker in self._list_workers()
        )

    def submit(
        self,
        request: WorkerRequest,
        on_update: UpdateCallback | None = None,
        *,
        prefer_fastest: bool = False,
    ) -> "Future[Any]":
        """Queue `request`. With `prefer_fastest`, a training waits for the fastest hardware."""
        pending = _PendingRequest(request, on_update, prefer_fastest)
        self._send_request(pending)
        return pending.future

    def run(self, request: WorkerRequest, on_update: UpdateCallback | None = None) -> Any:
        """Run `request` on the fastest hardware that can run it, and return its result."""
        future = self.submit(request, on_update, prefer_fastest=True)
        while not self.wait([future], self._poll_interval_s):
            pass
        return future.result()

    def wait(self, futures: Collection["Future[Any]"], timeout_s: float) -> "Future[Any] | None":
        """Handle messages until one of `futures` is done and return it, or None on a timeout."""
        deadline_s = time.monotonic() + timeout_s
        while not (completed := next((future for future in futures if future.done()), None)):
            is_blocked = self._handle_missing_workers()
            with self._clock.pause(is_blocked):
                message = self.connection.receive(max(deadline_s - time.monotonic(), 0))
            if message is None:
                self._progress.refresh()
                return None
            self._handle_message(message)
        self.last_source = self._result_sources.pop(completed, self.last_source)
        return completed

    def _wait_for_target(self, selector: TargetSelector) -> WorkerCapabilities:
        while not (target := selector.select_target(self._list_capabilities(refresh=True))):
            self._warn_missing_worker(selector.format_requirement(), "measure")
            with self._clock.pause():
                time.sleep(self._poll_interval_s)
        self._reported_requirement = None
        return target

    def _handle_message(self, message: Message) -> None:
        key, kind, value = message
        pending = self._pending.pop(key) if message.is_final else self._pending[key]
        match kind:
            case MessageKind.STARTED:
                pending.worker = value
            case MessageKind.UPDATE:
                self._handle_update(pending, value)
            case MessageKind.RESULT:
                source = ReplySource(str(pending.worker), value.memory)
                self._result_sources[pending.future] = source
                pending.future.set_result(value.payload)
            case MessageKind.ERROR:
                pending.future.set_exception(value)
            case MessageKind.LOST:
                self._resubmit(pending, value)

    def _handle_update(self, pending: _PendingRequest, reply: WorkerReply) -> None:
        self.last_source = ReplySource(str(pending.worker), reply.memory)
        update: WorkerUpdate = reply.payload
        if isinstance(update, CheckpointUpdate):
            pending.update_train_job(checkpoint=update.checkpoint)
            pending.lost_worker_count = 0
        if pending.on_update:
            pending.on_update(update)

    def _resubmit(self, pending: _PendingRequest, lost_worker: str) -> None:
        if pending.worker is not None:  # a request that was only queued did not cause the loss
            pending.lost_worker_count += 1
        if pending.lost_worker_count >= _MAX_LOST_WORKERS:
            pending.future.set_exception(
                InsufficientMemoryError(
                    f"{pending.lost_worker_count} workers were lost while running this job, "
                    "possibly because they ran out of memory."
                )
            )
            return
        if pending.lost_worker_count > 1:
            pending.update_train_job(memory_fraction=_REDUCED_MEMORY_FRACTION)
        self._progress.show_warning(
            f"The worker {lost_worker} was lost. Its job is resubmitted to the next free worker."
        )
        self._list_workers(refresh=True)
        self._send_request(pending)

    def _send_request(self, pending: _PendingRequest) -> None:
        pending.resource, pending.worker = self._select_resource(pending), None
        self._pending[self.connection.submit(pending.request, pending.resource)] = pending

    def _select_resource(self, pending: _PendingRequest) -> str:
        if not isinstance(pending.request, TrainRequest):
            return self.target.measure_resource
        if not pending.prefer_fastest:
            return TRAIN_RESOURCE
        return next(filter(self.count_workers, DEVICE_TRAIN_RESOURCES), TRAIN_RESOURCE)

    def _handle_missing_workers(self) -> bool:
        """Reroute or report a queued request whose resource no worker has.

        Returns True if there is such a request and no other request is running.
        """
        blocked_keys = [
            key
            for key, pending in self._pending.items()
            if not (pending.worker or self.count_workers(pending.resource))
        ]
        if not blocked_keys:
            if self._reported_requirement:
                self._progress.show_warning("A worker has joined, so the command continues.")
            self._reported_requirement = None
            return False
        key = blocked_keys[0]
        resource = self._pending[key].resource
        if resource in DEVICE_TRAIN_RESOURCES:  # fall back to slower hardware
            self.connection.cancel(key)
            self._send_request(self._pending.pop(key))
        elif resource == TRAIN_RESOURCE:
            self._warn_missing_worker("trains", "train")
        else:
            selector = TargetSelector(conditions=self.target.conditions)
            self._warn_missing_worker(selector.format_requirement(), "measure")
        return not any(pending.worker for pending in self._pending.values())

    def _warn_missing_worker(self, requirement: str, role: Role) -> None:
        """Show the command that starts a worker with `role`, once for each `requirement`."""
        if requirement == self._reported_requirement:
            return
        self._reported_requirement = requirement
        sentences = [f"Paused, because no worker {requirement}."]
        targets = {str(worker) for worker in self._list_capabilities() if worker.conditions}
        if role == "measure" and targets:
            sentences.append(f"The connected workers measure with {'; '.join(sorted(targets))}.")
        endpoint = self.connection.endpoint
        command = f"edgenas cluster worker {endpoint} --role {role}"
        if endpoint.tls:
            command += " --tls DIRECTORY"
        sentences.append(f"To continue, start one: {command}")
        self._progress.show_warning(" ".join(sentences))

    def _list_capabilities(self, *, refresh: bool = False) -> list[WorkerCapabilities]:
        workers = self._list_workers(refresh=refresh)
        return [WorkerCapabilities(**worker.metadata) for worker in workers]

    def _list_workers(self, *, refresh: bool = False) -> list[WorkerInfo]:
        """Return the workers. Without `refresh`, the list may be one poll interval old."""
        if refresh or time.monotonic() - self._workers_listed_at_s >= self._poll_interval_s:
            self._workers = self.connection.list_workers()
            self._workers_listed_at_s = time.monotonic()
        return self._workers
