"""Resolving a command's profile and memory guard. No torch is imported, so errors come quickly."""

from collections.abc import Callable

from edgenas.core.clock import Clock
from edgenas.core.errors import EdgenasError
from edgenas.core.options import PathLike
from edgenas.core.progress import print_warning
from edgenas.core.records import Precision
from edgenas.device.detection import detect_machine
from edgenas.device.guard import GuardSettings, MemoryGuard
from edgenas.device.profiles import Profile, select_profile
from edgenas.device.sensors import HostSensor
from edgenas.execution.cluster.client import get_target_profile
from edgenas.execution.cluster.transport.endpoint import Endpoint


def resolve_profile(
    name: PathLike, cluster: Endpoint | None, clock: Clock, power_mode: str | None = None
) -> Profile:
    """Return the profile of the machine that measures: the `cluster`'s target, or this one."""
    if cluster is not None:
        return get_target_profile(cluster, name, power_mode, clock)
    if power_mode is not None:
        raise EdgenasError(
            "--power-mode selects among the workers of a --cluster. On this machine, use nvpmodel."
        )
    return select_profile(name, detect_machine())


def override_profile_precision(profile: Profile, precision: Precision | None) -> Profile:
    if precision is None:
        return profile
    if precision not in profile.latency.width_multiple:
        raise EdgenasError(f"The profile {profile.name} has no width_multiple for {precision}.")
    latency = profile.latency.model_copy(update={"precision": precision})
    return profile.model_copy(update={"latency": latency})


def create_guard_settings(
    profile: Profile, budget_bytes: int | None, warn: Callable[[str], None] = print_warning
) -> GuardSettings:
    return GuardSettings(profile.memory.share, budget_bytes, warn)


def create_host_guard(profile: Profile, budget_bytes: int | None) -> MemoryGuard:
    """Return a guard of this machine's RAM, for a command that does not train here."""
    return MemoryGuard(HostSensor(), create_guard_settings(profile, budget_bytes))
