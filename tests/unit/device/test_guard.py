"""The memory guard."""

import time

import psutil
import pytest

from edgenas.device import guard as guard_module
from edgenas.device.guard import GuardSettings, InsufficientMemoryError, MemoryGuard
from tests.support.memory import GIB, MIB, FakeSensor, create_fake_guard, create_host_guard


def test_default_budget_is_fraction_of_free_memory_and_limit_tracks_sensor():
    guard = create_fake_guard(used_bytes=GIB, free_bytes=5 * GIB)
    assert guard.read().limit_bytes == guard.budget_bytes == 5 * GIB
    guard.sensor.free_bytes = 2 * GIB
    assert 2 * GIB < guard.read().limit_bytes < 3 * GIB
    assert create_host_guard(2**59).read().limit_bytes < psutil.virtual_memory().total


def test_require_memory_releases_caches_before_raising():
    guard = create_fake_guard(2 * GIB, used_bytes=GIB + 900 * MIB)
    with guard.register_cache(lambda: setattr(guard.sensor, "used_bytes", GIB)):
        guard.require_memory(100 * MIB, "This")
        assert guard.sensor.used_bytes > GIB
        guard.require_memory(GIB, "This")
        with pytest.raises(
            InsufficientMemoryError, match=r"That needs about 3\.00 GiB of RAM.* is 2\.00 GiB"
        ):
            guard.require_memory(2 * GIB, "That")


def test_require_memory_waits_once_per_limit_drop(monkeypatch):
    sensor, messages = FakeSensor(free_bytes=8 * GIB), []
    guard = MemoryGuard(sensor, GuardSettings(0.8, 4 * GIB, messages.append))

    def require_under_pressure(free_bytes_after_wait):
        sensor.free_bytes = GIB
        guard.read()
        monkeypatch.setattr(
            time, "sleep", lambda _: setattr(sensor, "free_bytes", free_bytes_after_wait)
        )
        guard.require_memory(2 * GIB, "This")

    require_under_pressure(free_bytes_after_wait=8 * GIB)
    monkeypatch.setattr(guard_module, "_MEMORY_WAIT_TIMEOUT_S", 0.01)
    for _ in range(2):
        with pytest.raises(InsufficientMemoryError, match="other programs leave only"):
            require_under_pressure(free_bytes_after_wait=GIB)
    assert len(messages) == 2
