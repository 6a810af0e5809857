"""Hardware detection. It does not import torch, so a mismatched profile is rejected quickly."""

import contextlib
import importlib.util
import platform
import re
from dataclasses import dataclass
from pathlib import Path

import pynvml

from edgenas.device.system_files import read_text

# A container hides /proc/device-tree, so deploy/run-container.sh mounts it under /run/host.
_DEVICE_TREE_PATHS = ("proc/device-tree", "run/host/device-tree")
# Each entry applies from its L4T release up to the next entry's release.
_JETPACK_BY_L4T = {
    (32, 1): "4", (35, 1): "5.0", (35, 2): "5.1", (36, 2): "6.0", (36, 4, 0): "6.1",
    (36, 4, 3): "6.2", (37,): None, (38, 2): "7.0", (38, 4): "7.1", (39, 2): "7.2", (39, 3): None,
}  # fmt: skip


@dataclass(frozen=True)
class Machine:
    """The detected hardware and system software."""

    cpu: str
    cpu_flags: frozenset[str] = frozenset()
    gpu: str | None = None
    """The first discrete NVIDIA GPU."""
    is_jetson: bool = False
    board: str | None = None
    compatible: tuple[str, ...] = ()
    """A Jetson's device-tree identifiers. A container hides them unless they are mounted."""
    l4t: tuple[int, ...] = ()
    """The Jetson Linux (L4T) version, or () if unknown."""
    has_tensorrt: bool = False
    root: Path = Path("/")

    @property
    def jetpack(self) -> str | None:
        """The JetPack version, or None if the L4T version is not in the table."""
        releases = reversed(_JETPACK_BY_L4T.items())
        return next((name for l4t, name in releases if l4t <= self.l4t), None)

    def __str__(self) -> str:
        if self.is_jetson:
            return self.board or "a Jetson whose device tree is not visible"
        return f"{self.cpu} with {self.gpu or 'no NVIDIA GPU'}"


def detect_machine(root: Path = Path("/")) -> Machine:
    """Return the machine that the system files under `root` describe."""
    cpu_info = {
        key.strip(): value.strip()
        for key, _, value in (
            line.partition(":") for line in read_text(root / "proc/cpuinfo").splitlines()
        )
    }
    paths = (root / path for path in _DEVICE_TREE_PATHS)
    device_tree = next((path for path in paths if (path / "model").exists()), root)
    compatible = tuple(read_text(device_tree / "compatible").split("\0")[:-1])
    release = re.search(
        r"R(\d+) .*REVISION: (\d+)\.(\d+)", read_text(root / "etc/nv_tegra_release")
    )
    is_jetson = (
        any(entry.startswith("nvidia,tegra") for entry in compatible)
        or (root / "etc/nv_tegra_release").exists()
        or "tegra" in read_text(root / "proc/sys/kernel/osrelease")
    )
    board = read_text(device_tree / "model").strip("\0\n") if is_jetson else None
    return Machine(
        cpu=cpu_info.get("model name") or f"{platform.machine()} CPU",
        cpu_flags=frozenset(cpu_info.get("flags", "").split()),
        gpu=None if is_jetson else _get_gpu_name(),
        is_jetson=is_jetson,
        board=board or None,
        compatible=compatible,
        l4t=tuple(map(int, release.groups())) if release else (),
        has_tensorrt=importlib.util.find_spec("tensorrt") is not None,
        root=root,
    )


def _get_gpu_name() -> str | None:
    with contextlib.suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        try:
            return pynvml.nvmlDeviceGetName(pynvml.nvmlDeviceGetHandleByIndex(0))
        finally:
            pynvml.nvmlShutdown()
    return None
