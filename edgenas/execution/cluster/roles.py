"""The capabilities of workers, and the selection of those that measure for a command."""

import hashlib
from collections.abc import Iterable
from typing import Literal

from edgenas.core.errors import EdgenasError
from edgenas.core.records import MeasurementConditions, Record
from edgenas.device.profiles import Profile

Role = Literal["train", "measure", "both"]

TRAIN_RESOURCE = "train"
"""The Dask resource of every worker that trains."""
DEVICE_TRAIN_RESOURCES = ("train on cuda", "train on jetson", "train on cpu")
"""The Dask resources of the workers that train on each kind of hardware, fastest first."""


class WorkerCapabilities(Record):
    """What a worker announces when it joins a cluster."""

    role: Role
    profile: Profile
    conditions: MeasurementConditions | None
    """None if the worker only trains."""

    @property
    def measure_resource(self) -> str:
        """The Dask resource of all workers whose latencies are comparable with this worker's."""
        assert self.conditions is not None
        identity = self.profile.hardware.model_dump_json() + str(_get_device_key(self.conditions))
        return f"measure {hashlib.sha256(identity.encode()).hexdigest()[:16]}"

    def list_resources(self) -> list[str]:
        """Return the Dask resources by which jobs are routed to this worker."""
        resources = []
        if self.role != "measure":
            resources += [TRAIN_RESOURCE, f"train on {self.profile.hardware.kind}"]
        if self.conditions:
            resources.append(self.measure_resource)
        return resources

    def __str__(self) -> str:
        return f"{self.profile.name} ({self.conditions})" if self.conditions else self.profile.name


class TargetSelector(Record):
    """The requirements on the workers that measure. A field that is None matches any value."""

    profile: Profile | None = None
    power_mode: str | None = None
    conditions: MeasurementConditions | None = None
    """The conditions of a run that has already started."""

    def select_target(self, workers: Iterable[WorkerCapabilities]) -> WorkerCapabilities | None:
        """Return a matching worker, or None. Raises EdgenasError if the matching workers differ."""
        targets = {worker.measure_resource: worker for worker in workers if self._is_match(worker)}
        if len(targets) > 1:
            raise EdgenasError(
                "A run's latencies must come from one kind of target, but the workers that measure "
                f"differ: {'; '.join(sorted(map(str, targets.values())))}. Select one with a "
                "search's --profile and --power-mode, or stop the others."
            )
        return next(iter(targets.values()), None)

    def format_requirement(self) -> str:
        """Return a phrase such as "measures in the power mode MAXN", to follow "no worker"."""
        if self.conditions:
            return f"measures on {self.conditions}"
        parts = ["measures"]
        if self.profile:
            parts.append(f"with the profile {self.profile.name}")
        if self.power_mode:
            parts.append(f"in the power mode {self.power_mode}")
        return " ".join(parts)

    def _is_match(self, worker: WorkerCapabilities) -> bool:
        conditions = worker.conditions
        if conditions is None:
            return False
        profile, power_mode = self.profile or worker.profile, conditions.power_mode or ""
        return (
            profile.hardware == worker.profile.hardware
            and profile.latency.runtime == conditions.runtime
            and (self.power_mode or power_mode).lower() == power_mode.lower()
            and _get_device_key(self.conditions or conditions) == _get_device_key(conditions)
        )


def _get_device_key(conditions: MeasurementConditions) -> tuple[str, str, str, str | None]:
    """Return `conditions` without the precision and the thread count, which each job sets."""
    return conditions.device, conditions.runtime, conditions.runtime_version, conditions.power_mode
