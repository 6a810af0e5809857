"""Memory guards with real and fake sensors."""

from edgenas.device.guard import GuardSettings, MemoryGuard
from edgenas.device.sensors import HostSensor, Reading

MIB, GIB = 2**20, 2**30


def create_host_guard(budget_bytes=None):
    """Return a guard on this machine's real RAM."""
    return MemoryGuard(HostSensor(), GuardSettings(0.8, budget_bytes))


class FakeSensor:
    """A sensor that reports the values of its attributes, which a test may modify."""

    name = "RAM"

    def __init__(self, used_bytes=0, free_bytes=1024 * GIB):
        self.used_bytes, self.free_bytes = used_bytes, free_bytes

    def read(self):
        return Reading(self.used_bytes, self.free_bytes)


def create_fake_guard(budget_bytes=None, **sensor_values):
    """Return a guard on a `FakeSensor` constructed with `sensor_values`."""
    return MemoryGuard(FakeSensor(**sensor_values), GuardSettings(0.8, budget_bytes))
