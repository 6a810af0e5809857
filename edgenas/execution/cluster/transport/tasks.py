"""The functions that Dask calls on a worker, and a running request's channel to its coordinator."""

import queue
from concurrent.futures import Future
from pathlib import Path
from typing import Any, NamedTuple

from distributed import Worker

from edgenas.data.cache_entries import get_cache_entry
from edgenas.execution.cluster.transport.file_transfer import FileChunk, IncomingTransfer
from edgenas.execution.cluster.transport.protocol import ArtifactRequest, Message, MessageKind
from edgenas.execution.cluster.transport.serialization import serialize

# Stale entries are only removed from the cache in use, so a new name would orphan the old ones.
ARTIFACT_CACHE_NAME = "parcels"
_POLL_INTERVAL_S = 0.5


class JobCancelled(BaseException):
    """The request's coordinator has disconnected, so the worker is free for other requests."""


class QueuedRequest(NamedTuple):
    key: str
    coordinator_id: str
    """Also the Dask topic on which the coordinator receives messages."""
    content: bytes
    """The serialized request."""
    final_message: "Future[bytes]"


request_queue: "queue.SimpleQueue[QueuedRequest | None]" = queue.SimpleQueue()
"""The main thread runs the requests, because signals arrive there and the allocator behaves there
as it does in a local search. None means that the worker has stopped."""
_transfers: dict[str, IncomingTransfer] = {}


def run_request(key: str, coordinator_id: str, content: bytes) -> bytes:
    """Pass a request to the main thread, and return its serialized final Message."""
    request = QueuedRequest(key, coordinator_id, content, Future())
    request_queue.put(request)
    return request.final_message.result()


def receive_chunk(key: str, name: str, content: bytes) -> bool:
    """Write a chunk of the artifact that the request `key` awaits. False stops the sender."""
    if (transfer := _transfers.get(key)) is None:
        return False
    transfer.write_chunk(FileChunk(name, content))
    return not transfer.finished.is_set()


def finish_transfer(key: str) -> None:
    """Signal that the request `key` will receive no more chunks."""
    if transfer := _transfers.get(key):
        transfer.finished.set()


class Channel:
    """Connects one request to its coordinator. Every method can raise JobCancelled."""

    def __init__(self, worker: Worker, request: QueuedRequest) -> None:
        self._worker, self._key = worker, request.key
        self.coordinator_id = request.coordinator_id

    def send_message(self, kind: MessageKind, value: Any) -> None:
        self._raise_if_cancelled()
        self._worker.log_event(self.coordinator_id, serialize(Message(self._key, kind, value)))

    def send_update(self, value: Any) -> None:
        self.send_message(MessageKind.UPDATE, value)

    def fetch_artifact(self, digest: str) -> Path:
        """Return the artifact's directory in this machine's cache, downloading it if needed."""

        def download_artifact(directory: Path) -> None:
            transfer = _transfers[self._key] = IncomingTransfer(directory, digest)
            try:
                request = ArtifactRequest(self._worker.address, digest)
                self.send_message(MessageKind.ARTIFACT_REQUEST, request)
                while not transfer.finished.wait(_POLL_INTERVAL_S):
                    self._raise_if_cancelled()
            finally:
                del _transfers[self._key]
            transfer.verify_digest()

        return get_cache_entry(ARTIFACT_CACHE_NAME, digest, download_artifact)

    def _raise_if_cancelled(self) -> None:
        task = self._worker.state.tasks.get(self._key)
        if task is None or task.state == "cancelled" or self._worker.status.name != "running":
            raise JobCancelled
