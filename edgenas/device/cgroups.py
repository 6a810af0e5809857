"""The cgroup memory limits that a container or a service manager sets on this process."""

import math
from pathlib import Path
from typing import NamedTuple

from edgenas.device.system_files import read_counters, read_text


class _FileNames(NamedTuple):
    mount: str
    limits: tuple[str, ...]
    usage: str
    cache: tuple[str, ...]
    mapped_cache: str


_VERSION_1 = _FileNames(
    "sys/fs/cgroup/memory",
    ("memory.limit_in_bytes",),
    "memory.usage_in_bytes",
    ("total_active_file", "total_inactive_file"),
    "total_mapped_file",
)
_VERSION_2 = _FileNames(
    "sys/fs/cgroup",
    ("memory.max", "memory.high"),  # above memory.high, the kernel throttles the process heavily
    "memory.current",
    ("active_file", "inactive_file"),
    "file_mapped",
)
_NO_LIMIT_BYTES = 2**62  # version 1 represents "no limit" as a number near 2**63


class Cgroups:
    """The cgroups that have a memory limit, from this process's cgroup up to the root."""

    def __init__(self, root: Path) -> None:
        self._limited_groups: list[tuple[Path, _FileNames]] = []
        for line in read_text(root / "proc/self/cgroup").splitlines():
            _, controllers, path = line.split(":", 2)
            if controllers and "memory" not in controllers.split(","):
                continue
            names, group = _VERSION_1 if controllers else _VERSION_2, Path(path.lstrip("/"))
            # In a container, `path` may be the host's path while the cgroup is at the mount point.
            directories = (root / names.mount / ancestor for ancestor in (group, *group.parents))
            self._limited_groups += [
                (directory, names)
                for directory in directories
                if _read_limit_bytes(directory, names) < math.inf
            ]

    def read_free_bytes(self) -> float:
        """Return the smallest free memory of these cgroups, or infinity if there are none."""
        return min(
            (_read_group_free_bytes(*group) for group in self._limited_groups), default=math.inf
        )


def _read_limit_bytes(directory: Path, names: _FileNames) -> float:
    limits = (read_text(directory / name).strip() for name in names.limits)
    numbers = (int(text) for text in limits if text.isdigit())
    return min((number for number in numbers if number < _NO_LIMIT_BYTES), default=math.inf)


def _read_group_free_bytes(directory: Path, names: _FileNames) -> float:
    counters = read_counters(directory / "memory.stat")
    # The kernel reclaims the page cache before an OOM kill. Mapped pages are code, and so in use.
    cache_bytes = sum(counters.get(name, 0) for name in names.cache)
    reclaimable_bytes = cache_bytes - counters.get(names.mapped_cache, 0)
    usage_bytes = int(read_text(directory / names.usage) or 0)
    return _read_limit_bytes(directory, names) - usage_bytes + max(reclaimable_bytes, 0)
