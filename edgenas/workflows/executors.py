"""Selecting where a command's jobs run: on this machine, or on a cluster."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from edgenas.core.clock import Clock
from edgenas.core.progress import ProgressReporter
from edgenas.device.detection import Machine
from edgenas.device.guard import MemoryGuard
from edgenas.execution.cluster.client import connect_to_cluster
from edgenas.execution.cluster.roles import TargetSelector
from edgenas.measurement.factory import create_backend
from edgenas.measurement.meter import LatencyMeter
from edgenas.runs.state import RunState
from edgenas.workflows.resources import create_guard_settings, create_host_guard
from edgenas.workflows.settings import Request, SearchSettings

if TYPE_CHECKING:
    from edgenas.execution.jobs import Executor


@contextmanager
def create_executor(
    request: Request, state: RunState, machine: Machine, clock: Clock, progress: ProgressReporter
) -> Iterator[tuple["Executor", MemoryGuard]]:
    """Yield the executor and the guard of this machine's RAM.

    torch takes seconds to import, so it is imported only after the device has been accepted.
    """
    profile, settings = request.profile, request.settings
    power_mode = settings.power_mode if isinstance(settings, SearchSettings) else None
    selector = TargetSelector(profile=profile, power_mode=power_mode, conditions=state.conditions)
    with connect_to_cluster(request.cluster, selector, clock, progress) as dispatcher:
        if dispatcher is not None:
            from edgenas.execution.cluster.executor import ClusterExecutor

            guard = create_host_guard(profile, settings.memory_budget)
            reference_ms = state.start.reference_ms if state.start else None
            yield ClusterExecutor(dispatcher, profile.latency, reference_ms, guard), guard
            return
    progress.start_stage(f"Preparing the {profile.name} profile")
    backend = create_backend(profile.latency, machine, progress)
    meter = LatencyMeter(backend, state.get_reference_ms(backend.conditions))
    from edgenas.execution.inline import InlineExecutor, create_training_resources
    from edgenas.training.step.plan import create_plan_rules

    rules = create_plan_rules(profile, machine)
    guard_settings = create_guard_settings(profile, settings.memory_budget, progress.show_warning)
    with create_training_resources(rules, machine, guard_settings) as (guards, resources):
        yield InlineExecutor(meter, guards, resources), guards.host
