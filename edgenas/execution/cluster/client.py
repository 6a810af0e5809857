"""Connecting a command to a cluster. Dask is imported only when a connection is opened."""

from collections.abc import Iterator
from contextlib import contextmanager

from edgenas.core.clock import Clock
from edgenas.core.errors import EdgenasError
from edgenas.core.options import PathLike
from edgenas.core.progress import ProgressReporter
from edgenas.device.profiles import Profile, load_profile
from edgenas.execution.cluster.dispatcher import Dispatcher
from edgenas.execution.cluster.roles import TargetSelector
from edgenas.execution.cluster.transport.endpoint import Endpoint, parse_endpoint, validate_endpoint


def resolve_endpoint(
    cluster: str | None, tls: PathLike | None, stored: Endpoint | None = None
) -> Endpoint | None:
    """Return the endpoint that --cluster and --tls select, or None for this machine.

    An option that is None defaults to its value in `stored`, the endpoint that the run records.
    """
    if cluster == "none" or not (cluster or stored):
        if tls is not None:
            raise EdgenasError("--tls requires --cluster ADDRESS.")
        return None
    if cluster is None and tls is None:
        return stored
    return parse_endpoint(cluster or str(stored), tls or (stored.tls if stored else None))


@contextmanager
def connect_to_cluster(
    endpoint: Endpoint | None, selector: TargetSelector, clock: Clock, progress: ProgressReporter
) -> Iterator[Dispatcher | None]:
    """Yield a Dispatcher once a worker matches `selector`, or None if `endpoint` is None."""
    if endpoint is None:
        yield None
        return
    validate_endpoint(endpoint)
    from edgenas.execution.cluster.transport.connection import open_connection

    progress.start_stage(f"Joining the cluster at {endpoint}")
    with open_connection(endpoint) as connection:
        yield Dispatcher(connection, selector, clock, progress)


def get_target_profile(
    endpoint: Endpoint, name: PathLike, power_mode: str | None, clock: Clock
) -> Profile:
    """Wait for a worker that matches --profile `name` and `power_mode`, and return the profile."""
    requested = None if name == "auto" else load_profile(name)
    selector = TargetSelector(profile=requested, power_mode=power_mode)
    with connect_to_cluster(endpoint, selector, clock, ProgressReporter()) as dispatcher:
        assert dispatcher is not None
        target_profile = dispatcher.target.profile
    # A built-in profile's width multiples depend on the CPU that loads it, so use the target's.
    return target_profile if requested is None or name == target_profile.name else requested
