"""Dask's configuration for a few long jobs on machines whose latency is being measured."""

import logging
import ssl
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib.metadata import version
from typing import Any

import dask
from distributed import Security
from distributed.utils import silence_logging_cmgr

from edgenas import __version__
from edgenas.core.errors import EdgenasError
from edgenas.execution.cluster.transport.endpoint import (
    AUTHORITY_NAME,
    CERTIFICATE_NAME,
    KEY_NAME,
    LOOPBACK_HOST,
    Endpoint,
)

VERSIONS_KEY = "edgenas-versions"
"""The key of the scheduler's `format_versions()` in its metadata."""
# Dask always opens an HTTP port, without TLS. These options bind it to loopback, with no pages.
NO_DASHBOARD_OPTIONS: dict[str, Any] = {
    "dashboard": False,
    "dashboard_address": f"{LOOPBACK_HOST}:0",
}
_DASK_CONFIG = {
    # The Dispatcher resubmits a lost job itself, from the job's last checkpoint.
    "scheduler.allowed-failures": 0,
    "scheduler.worker-ttl": "2 minutes",
    "scheduler.http.routes": [],
    "worker.http.routes": [],
    # Otherwise the scheduler retains the last 1,000 messages, which include checkpoints.
    "admin.low-level-log-length": 0,
    # By default these timers fire up to 100 times a second, which would disturb measurements.
    "worker.profile.enabled": False,
    "admin.tick.interval": "2s",
    "admin.tick.limit": "1h",
    "admin.system-monitor.interval": "10s",
    "admin.system-monitor.gil.enabled": False,
    "diagnostics.nvml": False,
    "admin.large-graph-warning-threshold": "1TB",
}


@contextmanager
def configure_dask() -> Iterator[None]:
    """Apply the configuration, and silence Dask's log: edgenas reports each failure in one line."""
    with (
        dask.config.set({f"distributed.{key}": value for key, value in _DASK_CONFIG.items()}),
        ExitStack() as stack,
    ):
        for logger_name in ("distributed", "tornado"):
            stack.enter_context(silence_logging_cmgr(logging.CRITICAL + 1, logger_name))
        yield


def format_versions() -> str:
    """Return the versions that must be equal on all members of a cluster."""
    return f"edgenas {__version__} with Dask {version('distributed')}"


def create_security(endpoint: Endpoint) -> Security:
    """Return Dask's settings for mutual TLS with the certificates of `endpoint`, if it has any."""
    if endpoint.tls is None:
        return Security(require_encryption=False)
    paths = {"cert": f"{endpoint.tls}/{CERTIFICATE_NAME}", "key": f"{endpoint.tls}/{KEY_NAME}"}
    role_options = {
        f"tls_{role}_{kind}": path
        for role in ("client", "scheduler", "worker")
        for kind, path in paths.items()
    }
    security = Security(
        require_encryption=True, tls_ca_file=f"{endpoint.tls}/{AUTHORITY_NAME}", **role_options
    )
    try:
        security.get_connection_args("client")
    except ssl.SSLError as error:
        raise EdgenasError(
            f"The certificates in --tls {endpoint.tls} cannot be loaded: {error}"
        ) from error
    return security
