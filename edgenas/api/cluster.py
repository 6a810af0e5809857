"""The functions behind `edgenas cluster`. Dask is imported after the address has been validated."""

from typing import Annotated, get_args

from pydantic import Field

from edgenas.core.errors import EdgenasError
from edgenas.core.options import Bytes, PathLike, validate_options
from edgenas.core.progress import ProgressReporter
from edgenas.core.records import Record
from edgenas.device.detection import detect_machine
from edgenas.device.profiles import select_profile
from edgenas.execution.cluster.roles import Role, WorkerCapabilities
from edgenas.execution.cluster.transport.endpoint import parse_endpoint
from edgenas.measurement.factory import create_backend
from edgenas.workflows.resources import create_guard_settings


class _WorkerSettings(Record):
    role: Role
    port: Annotated[int, Field(ge=0, le=65535)] = 0
    memory_budget: Bytes | None = None


def run_scheduler(address: str, tls: PathLike | None = None) -> None:
    """Print the address that the scheduler listens on, and serve until stopped."""
    endpoint = parse_endpoint(address, tls)
    from edgenas.execution.cluster.transport import scheduler

    scheduler.run_scheduler(endpoint, lambda bound: print(f"Listening on {bound}", flush=True))


def run_worker(
    address: str,
    role: str,
    *,
    profile: PathLike = "auto",
    memory_budget: int | str | None = None,
    port: int | None = None,
    tls: PathLike | None = None,
) -> None:
    """Join the cluster at `address`, and run the jobs of `role` until stopped or disconnected."""
    if role not in get_args(Role):
        raise EdgenasError(f"--role must be train, measure or both, not {role!r}.")
    settings = validate_options(_WorkerSettings, role=role, port=port, memory_budget=memory_budget)
    endpoint, machine = parse_endpoint(address, tls), detect_machine()
    worker_profile = select_profile(profile, machine)
    from edgenas.execution.cluster.transport.connection import open_connection
    from edgenas.execution.cluster.transport.worker import serve_requests

    with open_connection(endpoint):  # raises if the scheduler has other versions
        pass
    conditions = None
    if role != "train":
        conditions = create_backend(worker_profile.latency, machine, ProgressReporter()).conditions
    capabilities = WorkerCapabilities(
        role=settings.role, profile=worker_profile, conditions=conditions
    )

    # torch takes seconds to import, so it is imported after the options have been accepted.
    from edgenas.execution.cluster.request_handler import RequestHandler
    from edgenas.execution.inline import create_training_resources
    from edgenas.training.step.plan import PlanRules, create_plan_rules

    def print_joined(name: str) -> None:
        print(f"Joined {endpoint} as {name}: {role}, {capabilities}", flush=True)

    # A board that only builds engines creates no CUDA context in torch, which saves its memory.
    uses_torch = role != "measure" or worker_profile.latency.runtime == "torch"
    rules = create_plan_rules(worker_profile, machine) if uses_torch else PlanRules()
    guard_settings = create_guard_settings(worker_profile, settings.memory_budget)
    with create_training_resources(rules, machine, guard_settings) as (guards, resources):
        serve_requests(
            endpoint,
            settings.port,
            capabilities.list_resources(),
            capabilities.model_dump(mode="json"),
            print_joined,
            RequestHandler(capabilities, machine, guards, resources).handle_request,
        )


def list_workers(address: str, tls: PathLike | None = None) -> dict[str, WorkerCapabilities]:
    """Return the capabilities of each worker of the cluster at `address`, by worker name."""
    endpoint = parse_endpoint(address, tls)
    from edgenas.execution.cluster.transport.connection import open_connection

    with open_connection(endpoint) as connection:
        workers = connection.list_workers()
    return {worker.name: WorkerCapabilities(**worker.metadata) for worker in workers}
