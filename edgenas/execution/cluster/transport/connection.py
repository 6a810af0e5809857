"""A coordinator's connection to a cluster: submitting requests and receiving their messages."""

import queue
import socket
import threading
import uuid
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from distributed import Client, Future, KilledWorker
from distributed.versions import VersionMismatchWarning

from edgenas.core.errors import ClusterConnectionError, EdgenasError
from edgenas.execution.cluster.transport import tasks
from edgenas.execution.cluster.transport.endpoint import Endpoint, validate_endpoint
from edgenas.execution.cluster.transport.file_transfer import ChunkReader, compute_digest
from edgenas.execution.cluster.transport.protocol import (
    METADATA_KEY,
    ArtifactRequest,
    Message,
    MessageKind,
    WorkerInfo,
)
from edgenas.execution.cluster.transport.serialization import deserialize, serialize
from edgenas.execution.cluster.transport.settings import (
    VERSIONS_KEY,
    configure_dask,
    create_security,
    format_versions,
)

CONNECT_TIMEOUT_S = 10
_PORT_CHECK_TIMEOUT_S = 2


@contextmanager
def open_connection(endpoint: Endpoint) -> Iterator["Connection"]:
    """Connect to the scheduler. Raises EdgenasError if it refuses or has other versions."""
    validate_endpoint(endpoint)
    security = create_security(endpoint)
    with configure_dask(), warnings.catch_warnings():
        # A board's Python and NumPy are older than a workstation's. What must match is checked.
        warnings.simplefilter("ignore", VersionMismatchWarning)
        try:
            client = Client(
                endpoint.url, security=security, timeout=CONNECT_TIMEOUT_S, set_as_default=False
            )
        except (OSError, ValueError) as error:  # ValueError: a plain-text reply to a TLS handshake
            raise _create_connect_error(endpoint) from error
        try:
            scheduler_versions = client.get_metadata(VERSIONS_KEY, "no edgenas")
            if scheduler_versions != format_versions():
                raise EdgenasError(
                    f"The scheduler at {endpoint} has {scheduler_versions}, but this machine has "
                    f"{format_versions()}. Install the same versions on every machine."
                )
            yield Connection(client, endpoint)
        finally:
            with suppress(OSError):
                client.close()


def _create_connect_error(endpoint: Endpoint) -> EdgenasError:
    """Distinguish a closed port from a failed handshake."""
    try:
        socket.create_connection((endpoint.host, endpoint.port), _PORT_CHECK_TIMEOUT_S).close()
    except OSError as error:
        return EdgenasError(
            f"No scheduler is listening at {endpoint} ({error.strerror or error}). Start one with "
            "`edgenas cluster scheduler`. To use a run without its cluster, pass --cluster none."
        )
    credentials = f"with --tls {endpoint.tls}" if endpoint.tls else "without --tls"
    return EdgenasError(
        f"The scheduler at {endpoint} rejected a connection {credentials}. Pass the same "
        "certificates as the scheduler's --tls, or none if the scheduler has none."
    )


class Connection:
    """Background threads put every message in one queue, which `receive` reads."""

    def __init__(self, client: Client, endpoint: Endpoint) -> None:
        self.endpoint, self._client = endpoint, client
        self._messages: queue.SimpleQueue[Message] = queue.SimpleQueue()
        self._futures: dict[str, Future] = {}
        self._artifacts: dict[str, ChunkReader] = {}
        self._topic = f"edgenas-{client.id}"
        client.subscribe_topic(self._topic, lambda event: self._messages.put(deserialize(event[1])))

    def list_workers(self) -> list[WorkerInfo]:
        """Return the edgenas workers. Raises ClusterConnectionError if the scheduler is lost."""
        if self._client.status != "running":
            raise self._create_disconnect_error()
        try:
            workers = self._client.sync(self._client.scheduler.identity, n_workers=-1)["workers"]
        except OSError as error:
            raise self._create_disconnect_error() from error
        return [
            WorkerInfo(worker["name"], frozenset(worker["resources"]), worker[METADATA_KEY])
            for worker in workers.values()
            if METADATA_KEY in worker
        ]

    def register_artifact(self, read_chunks: ChunkReader) -> str:
        """Return the digest by which a worker can fetch the files of `read_chunks`."""
        digest = compute_digest(read_chunks())
        self._artifacts[digest] = read_chunks
        return digest

    def submit(self, request: Any, resource: str) -> str:
        """Queue `request` for any worker that has `resource`, and return its messages' key."""
        key, content = f"job-{uuid.uuid4().hex}", serialize(request)
        try:
            self._futures[key] = future = self._client.submit(
                tasks.run_request, key, self._topic, content, key=key, resources={resource: 1}
            )
        except Exception as error:  # Dask raises no narrower type for a client that has closed
            raise self._create_disconnect_error() from error
        threading.Thread(target=self._wait_for_result, args=(key, future), daemon=True).start()
        return key

    def cancel(self, key: str) -> None:
        """Cancel the request `key`, and discard its later messages."""
        self._futures.pop(key).cancel()

    def receive(self, timeout_s: float) -> Message | None:
        """Return the next message of a pending request, or None after `timeout_s`."""
        while True:
            try:
                message = self._messages.get(timeout=timeout_s)
            except queue.Empty:
                return None
            if message.key not in self._futures:
                continue
            if message.kind is MessageKind.ARTIFACT_REQUEST:
                arguments = message.key, message.value
                threading.Thread(target=self._send_artifact, args=arguments, daemon=True).start()
                continue
            if message.is_final:
                self._futures.pop(message.key).release()
            return message

    def _wait_for_result(self, key: str, future: Future) -> None:
        try:
            message = deserialize(future.result())
        except KilledWorker as error:
            message = Message(key, MessageKind.LOST, error.last_worker.name)
        except BaseException:
            message = Message(key, MessageKind.ERROR, self._create_disconnect_error())
        self._messages.put(message)

    def _send_artifact(self, key: str, request: ArtifactRequest) -> None:
        workers = [request.worker_address]
        # A failure needs no report here: either the worker is lost, or its digest check fails.
        with suppress(Exception):
            try:
                for name, content in self._artifacts[request.digest]():
                    replies = self._client.run(
                        tasks.receive_chunk, key, name, content, workers=workers
                    )
                    if not replies[request.worker_address]:
                        break
            finally:
                self._client.run(tasks.finish_transfer, key, workers=workers)

    def _create_disconnect_error(self) -> ClusterConnectionError:
        return ClusterConnectionError(
            f"Lost the connection to the scheduler at {self.endpoint}. Restart the scheduler and "
            "its workers."
        )
