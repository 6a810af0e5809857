"""Memory sensors, cgroup limits, and the GPU allocator's cap.

The files and NVML replies use the real formats, following listings that owners of these boards
have published. None was captured from hardware.
"""

import os
import subprocess
import sys
from types import SimpleNamespace

import psutil
import pynvml
import pytest
import torch

from edgenas.device.guard import GuardSettings
from edgenas.device.sensors import DiscreteSensor, Gpu, HostSensor, UnifiedSensor
from edgenas.training.step import guards
from tests.support.memory import GIB, MIB

# /proc/meminfo in MiB. The Orin's swap is zram, and the Thor's page cache fills its RAM.
ORIN_NANO = {"MemTotal": 7620, "MemFree": 3100, "MemAvailable": 5800, "Cached": 2750,
             "SwapFree": 3810, "NvMapMemUsed": 240, "CmaFree": 200}  # fmt: skip
THOR = {"MemTotal": 125_770, "MemFree": 2000, "MemAvailable": 118_000, "Cached": 116_500}
DESKTOP = {"MemTotal": 64_000, "MemFree": 9000, "MemAvailable": 50_000, "Cached": 41_000}
NOT_SUPPORTED = pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
OWN_PROCESSES = [SimpleNamespace(pid=os.getpid(), usedGpuMemory=900 * MIB)]
OTHER_PROCESSES = [
    SimpleNamespace(pid=-1, usedGpuMemory=14 * GIB),
    SimpleNamespace(pid=-2, usedGpuMemory=None),
]
DESKTOP_NVML = {
    "nvmlInit": None,
    "nvmlDeviceGetCount": 2,
    "nvmlDeviceGetHandleByUUID": "handle",
    "nvmlDeviceGetMemoryInfo": SimpleNamespace(total=24 * GIB, free=9 * GIB, used=15 * GIB),
    "nvmlDeviceGetComputeRunningProcesses": OTHER_PROCESSES + OWN_PROCESSES,
}
JETSON_NVML = {"nvmlInit": None, "nvmlDeviceGetCount": 1, "nvmlDeviceGetHandleByIndex": "handle"}
# torch's reserved memory, and CUDA's free memory, which on a Jetson follows MemFree.
GPU = Gpu("GPU-1", get_allocator_bytes=lambda: 500 * MIB, get_free_bytes=lambda: 2000 * MIB)


@pytest.fixture
def simulate_host(tmp_path, monkeypatch):
    """Provide a function that simulates /proc, /sys and NVML, and returns a HostSensor."""

    def simulate(meminfo, nvml=None, files=None):
        zero_counters = dict.fromkeys(("Buffers", "Active", "Inactive", "Shmem", "Slab"), 0)
        lines = (
            f"{name + ':':16}{mib * 1024:8} kB\n" for name, mib in (zero_counters | meminfo).items()
        )
        meminfo_text = "".join(lines) + "HugePages_Total:       0\n"
        for name, text in {"proc/meminfo": meminfo_text, **(files or {})}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        for name in {*DESKTOP_NVML, *JETSON_NVML}:
            monkeypatch.setattr(
                pynvml, name, create_nvml_stub((nvml or {}).get(name, NOT_SUPPORTED))
            )
        return HostSensor(tmp_path)

    def read_virtual_memory(real=psutil.virtual_memory):
        with monkeypatch.context() as patch:
            patch.setattr(psutil, "PROCFS_PATH", str(tmp_path / "proc"))
            return real()

    monkeypatch.setattr(psutil, "virtual_memory", read_virtual_memory)
    return simulate


def create_nvml_stub(reply):
    def call(*arguments):
        if isinstance(reply, Exception):
            raise reply
        return reply

    return call


@pytest.mark.parametrize(
    ("meminfo", "nvml", "gpu_mib", "free_mib"),
    [
        (ORIN_NANO, {"nvmlInit": pynvml.NVMLError(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)}, 500, 5600),
        (ORIN_NANO, JETSON_NVML, 500, 5600),
        (
            THOR,
            JETSON_NVML | {"nvmlDeviceGetComputeRunningProcesses": OTHER_PROCESSES + OWN_PROCESSES},
            900,
            118_000,
        ),
    ],
    ids=["JetPack 5", "Orin", "Thor"],
)
def test_unified_sensor_reads_used_and_free_memory(simulate_host, meminfo, nvml, gpu_mib, free_mib):
    host = simulate_host(meminfo, nvml)
    reading = UnifiedSensor(host, GPU).read()
    assert reading.free_bytes == free_mib * MIB
    assert reading.used_bytes - host.read().used_bytes == pytest.approx(gpu_mib * MIB, abs=5 * MIB)


@pytest.mark.parametrize("failing_call", [None, *DESKTOP_NVML])
def test_discrete_sensor_tolerates_any_nvml_failure(simulate_host, failing_call):
    reading = DiscreteSensor(
        simulate_host(DESKTOP, DESKTOP_NVML | {failing_call: NOT_SUPPORTED}), GPU
    ).read()
    has_process_usage = failing_call in (None, "nvmlDeviceGetMemoryInfo")
    has_free_memory = failing_call in (None, "nvmlDeviceGetComputeRunningProcesses")
    assert reading.used_bytes == (900 if has_process_usage else 500) * MIB
    assert reading.free_bytes == (9 * GIB if has_free_memory else 2000 * MIB)


def test_sensor_counts_cuda_context_without_nvml(simulate_host):
    sensor = UnifiedSensor(simulate_host(ORIN_NANO, JETSON_NVML), GPU)
    before = sensor.read().used_bytes
    sensor.measure_cuda_context(
        lambda: simulate_host(ORIN_NANO | {"MemAvailable": 5500}, JETSON_NVML)
    )
    assert sensor.read().used_bytes - before == pytest.approx(300 * MIB, abs=5 * MIB)


STAT_2 = f"anon 1\nfile_mapped {100 * MIB}\ninactive_file {300 * MIB}\nactive_file {200 * MIB}\n"
STAT_1 = f"cache 1\ntotal_mapped_file {100 * MIB}\ntotal_inactive_file {500 * MIB}\n"


@pytest.mark.parametrize(
    ("membership", "files", "free_mib"),
    [
        ("0::/\n", {"memory.max": 2 * GIB, "memory.current": GIB, "memory.stat": STAT_2}, 1424),
        ("0::/\n", {"memory.max": "max", "memory.high": "max", "memory.current": GIB}, 5600),
        ("0::/\n", {"memory.max": 64 * GIB, "memory.current": GIB}, 5600),
        (
            "0::/user.slice/a.scope\n",
            {
                "user.slice/a.scope/memory.max": 4 * GIB,
                "user.slice/a.scope/memory.current": GIB,
                "user.slice/memory.high": 3 * GIB,
                "user.slice/memory.current": 2 * GIB,
            },
            1024,
        ),
        (
            "5:cpu,cpuacct:/docker/1f\n4:memory:/docker/1f\n0::/\n",
            {
                "memory/memory.limit_in_bytes": 2 * GIB,
                "memory/memory.usage_in_bytes": GIB,
                "memory/memory.stat": STAT_1,
            },
            1424,
        ),
        ("4:memory:/\n", {"memory/memory.limit_in_bytes": 9223372036854771712}, 5600),
    ],
    ids=[
        "docker",
        "no limit",
        "limit above RAM",
        "parent cgroup",
        "version 1",
        "no limit in version 1",
    ],
)
def test_cgroup_limit_reduces_free_memory(simulate_host, membership, files, free_mib):
    files = {f"sys/fs/cgroup/{name}": f"{text}\n" for name, text in files.items()}
    host = simulate_host(ORIN_NANO, JETSON_NVML, files | {"proc/self/cgroup": membership})
    assert UnifiedSensor(host, GPU).read().free_bytes == free_mib * MIB


@pytest.mark.parametrize("is_integrated", [False, True])
def test_gpu_allocator_is_capped_at_limit(simulate_host, monkeypatch, is_integrated):
    host, fractions = simulate_host(DESKTOP, DESKTOP_NVML), []
    properties = SimpleNamespace(is_integrated=is_integrated, total_memory=24 * GIB, uuid="1")
    cuda = SimpleNamespace(
        current_device=int,
        get_device_properties=lambda index: properties,
        memory_reserved=GPU.get_allocator_bytes,
        empty_cache=int,
        set_per_process_memory_fraction=fractions.append,
    )
    monkeypatch.setattr(guards, "torch", SimpleNamespace(cuda=cuda, zeros=lambda *_, **__: None))
    monkeypatch.setattr(guards, "HostSensor", lambda: host)
    with guards.create_memory_guards("cuda", False, GuardSettings(0.8, 8 * GIB)) as (
        host_guard,
        training_guard,
    ):
        assert (host_guard is training_guard) == is_integrated
        non_allocator_bytes = 400 * MIB + is_integrated * host.read().used_bytes
        assert 0 < 8 * GIB - non_allocator_bytes - fractions[-1] * 24 * GIB < 100 * MIB
    assert fractions[-1] == 1


@pytest.mark.cuda
def test_real_gpu_allocation_respects_budget():
    with guards.create_memory_guards("cuda", False, GuardSettings(0.8)) as (_, guard):
        before = guard.read().used_bytes
        guard.budget_bytes = before + GIB
        allocation = torch.zeros(GIB // 2, dtype=torch.uint8, device="cuda")
        assert guard.read().used_bytes - before >= 0.9 * allocation.nbytes
        with pytest.raises(RuntimeError):
            torch.zeros(GIB, dtype=torch.uint8, device="cuda")


def test_host_sensor_counts_only_new_children():
    def start_child():
        code = "allocation = b'x' * 200 * 2**20; print(flush=True); input()"
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        return subprocess.Popen([sys.executable, "-c", code], **pipes)

    with start_child() as preexisting_child:
        preexisting_child.stdout.readline()
        sensor = HostSensor()
        with start_child() as new_child:
            new_child.stdout.readline()
            sensor.find_children()
            extra_bytes = sensor.read().used_bytes - psutil.Process().memory_info().rss
    assert 200 * MIB < extra_bytes < 250 * MIB
    assert sensor.read().used_bytes < psutil.Process().memory_info().rss + 10 * MIB
