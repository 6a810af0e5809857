"""Dask's scheduler, which forwards requests and holds no state that a run needs."""

import asyncio
from collections.abc import Callable

from distributed import Scheduler

from edgenas.core.errors import EdgenasError
from edgenas.execution.cluster.transport.endpoint import Endpoint
from edgenas.execution.cluster.transport.settings import (
    NO_DASHBOARD_OPTIONS,
    VERSIONS_KEY,
    configure_dask,
    create_security,
    format_versions,
)


def run_scheduler(endpoint: Endpoint, on_ready: Callable[[Endpoint], None]) -> None:
    """Serve until stopped. `on_ready` receives the bound endpoint, since port 0 means any port."""

    async def serve() -> None:
        scheduler = Scheduler(
            host=endpoint.host,
            port=endpoint.port,
            protocol=endpoint.protocol,
            security=create_security(endpoint),
            **NO_DASHBOARD_OPTIONS,
        )
        try:
            await scheduler
        except RuntimeError as error:
            raise EdgenasError(f"Cannot listen on {endpoint}: {error.__cause__}") from error
        scheduler.set_metadata([VERSIONS_KEY], format_versions())
        on_ready(endpoint.model_copy(update={"port": scheduler.port}))
        await scheduler.finished()

    with configure_dask():
        asyncio.run(serve())
