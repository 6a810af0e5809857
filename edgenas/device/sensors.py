"""Sensors of used and free memory, for host RAM, a discrete GPU and unified memory."""

import contextlib
import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, Protocol

import psutil
import pynvml

from edgenas.device.cgroups import Cgroups
from edgenas.device.system_files import read_counters

# A scan for child processes reads all of /proc, so scans are rate-limited.
_CHILD_SCAN_INTERVAL_S = 2.0


class Reading(NamedTuple):
    """One sample of a sensor."""

    used_bytes: int
    """The memory used by this command, including its child processes."""
    free_bytes: int
    """The memory that this command could still allocate."""
    peak_bytes: int = 0
    """The operating system's high-water mark, or 0 if there is none."""


class Sensor(Protocol):
    """A source of readings for one kind of memory. `name` is stored in events."""

    name: str

    def read(self) -> Reading: ...

    def find_children(self) -> None:
        """Scan for new child processes now, without waiting for the next periodic scan."""


class HostSensor:
    """Host RAM. Swap does not count as free, because a Jetson's swap is zram in the same RAM."""

    name = "RAM"

    def __init__(self, root: Path = Path("/")) -> None:
        self.root = root
        self._cgroups = Cgroups(root)
        self._process = psutil.Process()
        # Exclude the children and the peak that the calling program had before this command.
        self._preexisting_children = set(self._process.children(recursive=True))
        self._initial_peak_bytes = self._read_peak_rss_bytes()
        self._children: list[psutil.Process] = []
        self._last_scan_time = -math.inf

    def find_children(self) -> None:
        descendants = self._process.children(recursive=True)
        self._children = [child for child in descendants if child not in self._preexisting_children]
        self._last_scan_time = time.monotonic()

    def get_pids(self) -> set[int]:
        return {process.pid for process in (self._process, *self._children)}

    def read(self) -> Reading:
        if time.monotonic() - self._last_scan_time > _CHILD_SCAN_INTERVAL_S:
            self.find_children()
        used_bytes = self._process.memory_info().rss
        for child in self._children:
            with contextlib.suppress(psutil.Error):  # the child has exited
                used_bytes += child.memory_info().rss
        free_bytes = min(psutil.virtual_memory().available, self._cgroups.read_free_bytes())
        peak_bytes = self._read_peak_rss_bytes()
        is_new_peak = peak_bytes > self._initial_peak_bytes
        return Reading(used_bytes, int(free_bytes), peak_bytes if is_new_peak else 0)

    def _read_peak_rss_bytes(self) -> int:
        return read_counters(self.root / "proc/self/status").get("VmHWM", 0)


class Gpu(NamedTuple):
    """The CUDA runtime's memory queries for the training GPU."""

    uuid: str | None
    get_allocator_bytes: Callable[[], int]
    """Returns the memory reserved by torch's caching allocator."""
    get_free_bytes: Callable[[], int]


class Nvml:
    """NVML's memory queries for one GPU. Any NVML call may fail, and on a Jetson most do."""

    def __init__(self, uuid: str | None) -> None:
        self._handle = None
        with contextlib.suppress(pynvml.NVMLError):
            pynvml.nvmlInit()
            # NVML ignores CUDA_VISIBLE_DEVICES, so an index is only safe if there is one GPU.
            if pynvml.nvmlDeviceGetCount() == 1:
                self._handle = pynvml.nvmlDeviceGetHandleByIndex(0)
            elif uuid:
                self._handle = pynvml.nvmlDeviceGetHandleByUUID(uuid)

    def read_free_bytes(self) -> int | None:
        """Return the free GPU memory, or None if unknown."""
        if self._handle is not None:
            with contextlib.suppress(pynvml.NVMLError):
                return int(pynvml.nvmlDeviceGetMemoryInfo(self._handle).free)
        return None

    def read_process_bytes(self, pids: set[int]) -> int:
        """Return the GPU memory of `pids`, or 0 if unknown (in a container, NVML has host PIDs)."""
        if self._handle is not None:
            with contextlib.suppress(pynvml.NVMLError):
                processes = pynvml.nvmlDeviceGetComputeRunningProcesses(self._handle)
                return sum(
                    process.usedGpuMemory or 0 for process in processes if process.pid in pids
                )
        return 0


class DiscreteSensor:
    """The memory of a discrete GPU."""

    name = "GPU memory"

    def __init__(self, host: HostSensor, gpu: Gpu) -> None:
        self._host, self._gpu, self._nvml = host, gpu, Nvml(gpu.uuid)
        self._context_bytes = 0

    def measure_cuda_context(self, start_cuda: Callable[[], object]) -> None:
        """Estimate the CUDA context's size as the untracked memory that `start_cuda` consumes.

        Only NVML's per-process figure includes the context, and that figure may be unavailable.
        """
        before = self.read()
        start_cuda()
        after = self.read()
        total_before_bytes = before.used_bytes + before.free_bytes
        self._context_bytes = max(total_before_bytes - after.used_bytes - after.free_bytes, 0)

    def read(self) -> Reading:
        free_bytes = self._nvml.read_free_bytes()
        return Reading(
            self._read_gpu_bytes(), self._gpu.get_free_bytes() if free_bytes is None else free_bytes
        )

    def find_children(self) -> None:
        self._host.find_children()

    def _read_gpu_bytes(self) -> int:
        tracked_bytes = self._gpu.get_allocator_bytes() + self._context_bytes
        return max(tracked_bytes, self._nvml.read_process_bytes(self._host.get_pids()))


class UnifiedSensor(DiscreteSensor):
    """RAM that the CPU and the GPU share.

    NVML reports no total for unified memory, and CUDA counts the page cache as used.
    """

    name = "unified memory"

    def read(self) -> Reading:
        host = self._host.read()
        meminfo = read_counters(self._host.root / "proc/meminfo")
        # The GPU's driver cannot use the contiguous-memory pool, which MemAvailable includes.
        free_bytes = min(host.free_bytes, meminfo["MemAvailable"] - meminfo.get("CmaFree", 0))
        return Reading(host.used_bytes + self._read_gpu_bytes(), free_bytes)
