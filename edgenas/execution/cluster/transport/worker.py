"""A Dask worker that runs one request at a time."""

import asyncio
import logging
import os
import socket
import threading
import traceback
from collections.abc import Callable, Collection
from concurrent.futures import Future
from typing import Any

from distributed import Worker

from edgenas.core.errors import ClusterConnectionError, DeviceStateError, EdgenasError
from edgenas.execution.cluster.transport.endpoint import Endpoint
from edgenas.execution.cluster.transport.protocol import METADATA_KEY, Message, MessageKind
from edgenas.execution.cluster.transport.serialization import deserialize, serialize
from edgenas.execution.cluster.transport.settings import (
    NO_DASHBOARD_OPTIONS,
    configure_dask,
    create_security,
)
from edgenas.execution.cluster.transport.tasks import (
    Channel,
    JobCancelled,
    QueuedRequest,
    request_queue,
)

_CONNECT_TIMEOUT_S = 30


def serve_requests(
    endpoint: Endpoint,
    port: int,
    resources: Collection[str],
    metadata: dict[str, Any],
    on_ready: Callable[[str], None],
    handle_request: Callable[[Any, Channel], Any],
) -> None:
    """Join the cluster, pass the worker's name to `on_ready`, and run requests on this thread.

    This function only ends by raising. The process must then exit, so that the scheduler reports
    the current request as lost.
    """
    name, worker_future = f"{socket.gethostname()}-{os.getpid()}", Future[Worker]()

    async def run_dask_worker() -> None:
        try:
            worker = await Worker(
                endpoint.url,
                # With None, Dask binds to the interface that routes to the scheduler.
                host=endpoint.host if endpoint.is_loopback else None,
                port=port,
                protocol=endpoint.protocol,
                security=create_security(endpoint),
                name=name,
                nthreads=1,
                resources=dict.fromkeys(resources, 1),
                startup_information={METADATA_KEY: lambda _: metadata},
                memory_limit=0,  # the MemoryGuard enforces the limit
                death_timeout=_CONNECT_TIMEOUT_S,
                **NO_DASHBOARD_OPTIONS,
            )
        except Exception as error:
            port_option = f" with --port {port}" if port else ""
            worker_future.set_exception(
                EdgenasError(f"Cannot join {endpoint}{port_option}: {error.__cause__ or error}")
            )
            return
        worker_future.set_result(worker)
        await worker.finished()
        request_queue.put(None)

    logging.disable(logging.INFO)  # Dask logs its shutdown after `configure_dask` has exited
    with configure_dask():
        threading.Thread(target=asyncio.run, args=(run_dask_worker(),), daemon=True).start()
        worker = worker_future.result()
        on_ready(name)
        while request := request_queue.get():
            channel = Channel(worker, request)
            request.final_message.set_result(
                serialize(_run_request(request, channel, name, handle_request))
            )
    raise ClusterConnectionError(f"Lost the connection to the scheduler at {endpoint}.")


def _run_request(
    request: QueuedRequest,
    channel: Channel,
    worker_name: str,
    handle_request: Callable[[Any, Channel], Any],
) -> Message:
    """Return the request's final message. Only a DeviceStateError propagates."""
    try:
        channel.send_message(MessageKind.STARTED, worker_name)
        result = handle_request(deserialize(request.content), channel)
        return Message(request.key, MessageKind.RESULT, result)
    except JobCancelled:
        return Message(request.key, MessageKind.LOST, worker_name)
    except DeviceStateError:  # the worker no longer has the conditions that it announced
        raise
    except EdgenasError as error:
        reported_error = type(error)(f"On the worker {worker_name}: {error}")
    except Exception as error:
        traceback.print_exc()
        reported_error = EdgenasError(
            f"The worker {worker_name} failed: {type(error).__name__}: {error}"
        )
    return Message(request.key, MessageKind.ERROR, reported_error)
