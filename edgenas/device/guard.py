"""The memory guard: enforces one memory budget on the readings of one sensor.

The guard has no background thread, because a thread would disturb latency measurements. Callers
check the guard before they allocate, and poll it while they run.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from edgenas.core.errors import InfeasibleModelError
from edgenas.core.records import MemoryUsage
from edgenas.core.units import format_bytes
from edgenas.device.heap import release_freed_memory
from edgenas.device.sensors import Sensor

_MAX_RESERVE_BYTES = 2**30
# An upper bound on any program's allocation rate, which determines how long a reading is valid.
_MAX_ALLOCATION_BYTES_PER_S = 2e10
_MAX_POLL_INTERVAL_S = 0.25
_MEMORY_WAIT_TIMEOUT_S = 30.0
# A limit below this fraction of its baseline means that other programs have taken memory.
_LIMIT_DROP_FACTOR = 0.9


class InsufficientMemoryError(InfeasibleModelError):
    """An operation needs more memory than the guard's limit allows."""

    cause = "memory"


class Usage(NamedTuple):
    """The memory in use and the limit, at the time of one reading."""

    used_bytes: int
    limit_bytes: int
    """The budget, or a lower value if other programs leave less memory free."""

    @property
    def available_bytes(self) -> int:
        return self.limit_bytes - self.used_bytes


class GuardSettings(NamedTuple):
    """The budget of a guard, and the callback for its message when it starts to wait."""

    memory_fraction: float
    budget_bytes: int | None = None
    """If None, the budget is the used memory plus `memory_fraction` of the free memory."""
    on_wait: Callable[[str], None] = lambda message: None


class MemoryGuard:
    """Tracks memory use against a budget, and releases caches to stay within the limit."""

    def __init__(
        self,
        sensor: Sensor,
        settings: GuardSettings,
        empty_gpu_cache: Callable[[], None] = lambda: None,
        on_reading: Callable[[Usage], None] = lambda usage: None,
    ) -> None:
        self.sensor = sensor
        fraction, budget_bytes, self._on_wait = settings
        self._empty_gpu_cache, self._on_reading = empty_gpu_cache, on_reading
        initial = sensor.read()
        self.budget_bytes = budget_bytes or initial.used_bytes + int(fraction * initial.free_bytes)
        self.peak_bytes = 0
        self._release_callbacks: list[Callable[[], None]] = []
        # Reserved for the system regardless of the budget: a board with no free memory freezes.
        self._reserve_bytes = min(int((1 - fraction) / 2 * initial.free_bytes), _MAX_RESERVE_BYTES)
        self._baseline_limit_bytes = self.read().limit_bytes

    def read(self) -> Usage:
        """Read the sensor, update `peak_bytes`, and return the usage."""
        used_bytes, free_bytes, peak_bytes = self.sensor.read()
        self.peak_bytes = max(self.peak_bytes, used_bytes, peak_bytes)
        limit_bytes = min(self.budget_bytes, used_bytes + free_bytes - self._reserve_bytes)
        self._usage, self._last_read_time = Usage(used_bytes, limit_bytes), time.monotonic()
        self._on_reading(self._usage)
        return self._usage

    def poll(self, required_bytes: float = 0) -> Usage:
        """Like `read`, but reuse the last reading while `required_bytes` certainly still fit."""
        validity_s = (self._usage.available_bytes - required_bytes) / _MAX_ALLOCATION_BYTES_PER_S
        is_fresh = time.monotonic() - self._last_read_time < min(validity_s, _MAX_POLL_INTERVAL_S)
        return self._usage if is_fresh else self.read()

    def try_free_memory(self, required_bytes: float) -> bool:
        """Release memory only until `required_bytes` are available, and return whether they are."""
        if self.poll(required_bytes).available_bytes >= required_bytes:
            return True
        self._trim_allocators()
        if self.read().available_bytes < required_bytes:
            self.release_caches()
        return self._usage.available_bytes >= required_bytes

    @contextmanager
    def register_cache(self, release: Callable[[], None]) -> Iterator[None]:
        """Call `release`, which drops a cache, when memory is low in this context and on exit."""
        self._release_callbacks.append(release)
        try:
            yield
        finally:
            self._release_callbacks.remove(release)
            release()

    def release_caches(self) -> None:
        """Drop all registered caches, and return freed memory to the system."""
        for release in self._release_callbacks:
            release()
        self._trim_allocators()
        self.read()

    def require_memory(self, required_bytes: float, description: str) -> None:
        """Make `required_bytes` available, or raise InsufficientMemoryError.

        If other programs have lowered the limit, first wait for them to free memory.
        `description` names the operation, and is the subject of the error message.
        """
        if self.try_free_memory(required_bytes):
            return
        total_bytes = self._usage.used_bytes + required_bytes
        has_limit_dropped = (
            self._usage.limit_bytes < _LIMIT_DROP_FACTOR * self._baseline_limit_bytes
        )
        if has_limit_dropped and total_bytes <= self._baseline_limit_bytes:
            timeout_s = _MEMORY_WAIT_TIMEOUT_S
            self._on_wait(f"Waiting up to {timeout_s:.0f} s for other programs to free memory.")
            deadline = time.monotonic() + timeout_s
            while time.monotonic() < deadline:
                time.sleep(_MAX_POLL_INTERVAL_S)
                if self.read().available_bytes >= required_bytes:
                    return
            self._baseline_limit_bytes = self._usage.limit_bytes  # wait only once per drop
        raise InsufficientMemoryError(
            f"{description} needs about {format_bytes(total_bytes)} of {self.sensor.name} "
            f"in total, but {self._describe_limit()}. Later steps may need more."
        )

    def get_memory_usage(self) -> MemoryUsage:
        """Read the sensor, and return the record that events and reports store."""
        usage = self.read()
        return MemoryUsage(
            kind=self.sensor.name,
            budget_bytes=self.budget_bytes,
            limit_bytes=usage.limit_bytes,
            used_bytes=usage.used_bytes,
            peak_bytes=self.peak_bytes,
        )

    def _trim_allocators(self) -> None:
        self._empty_gpu_cache()
        release_freed_memory()

    def _describe_limit(self) -> str:
        if self._usage.limit_bytes < self.budget_bytes:
            return f"other programs leave only {format_bytes(max(self._usage.limit_bytes, 0))}"
        return f"the memory budget (--memory-budget) is {format_bytes(self.budget_bytes)}"
