"""Creates the memory guards for the training device."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch

from edgenas.device.guard import GuardSettings, MemoryGuard, Usage
from edgenas.device.sensors import DiscreteSensor, Gpu, HostSensor, UnifiedSensor

# The memory that CUDA's libraries allocate outside torch's allocator.
_CUDA_LIBRARY_BYTES = 64 * 2**20


class MemoryGuards(NamedTuple):
    """The guards of host memory and of training memory.

    They are the same object unless the GPU is discrete. The memory budget applies to `training`.
    """

    host: MemoryGuard
    training: MemoryGuard


@contextmanager
def create_memory_guards(
    device: str, is_jetson: bool, settings: GuardSettings
) -> Iterator[MemoryGuards]:
    """Yield the guards for `device`. On a GPU, they limit torch's allocator within the context."""
    host_sensor = HostSensor()
    if device == "cpu":
        guard = MemoryGuard(host_sensor, settings)
        yield MemoryGuards(guard, guard)
        return
    properties = torch.cuda.get_device_properties(torch.cuda.current_device())
    is_unified = is_jetson or bool(properties.is_integrated)
    sensor_type = UnifiedSensor if is_unified else DiscreteSensor
    sensor = sensor_type(host_sensor, _create_gpu_handle(properties))
    sensor.measure_cuda_context(lambda: torch.zeros(1, device="cuda"))

    def limit_allocator(usage: Usage) -> None:
        """Make the allocator raise before the process is killed or the board freezes."""
        max_bytes = torch.cuda.memory_reserved() + usage.available_bytes - _CUDA_LIBRARY_BYTES
        fraction = min(max(max_bytes / properties.total_memory, 0.0), 1.0)
        torch.cuda.set_per_process_memory_fraction(fraction)

    guard = MemoryGuard(sensor, settings, torch.cuda.empty_cache, limit_allocator)
    host_settings = settings._replace(budget_bytes=None)
    host_guard = guard if is_unified else MemoryGuard(host_sensor, host_settings)
    try:
        yield MemoryGuards(host_guard, guard)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def _create_gpu_handle(properties: object) -> Gpu:
    uuid = getattr(properties, "uuid", None)  # added in torch 2.5
    return Gpu(
        uuid=None if uuid is None else f"GPU-{uuid}",
        get_allocator_bytes=torch.cuda.memory_reserved,
        get_free_bytes=lambda: torch.cuda.mem_get_info()[0],
    )
