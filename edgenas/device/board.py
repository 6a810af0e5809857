"""Board telemetry: power mode, GPU clock, temperature, thermal throttling and power draw."""

import contextlib
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import pynvml

from edgenas.device.detection import Machine
from edgenas.device.system_files import read_number, read_text

_GPU_DEVFREQ_PATTERNS = ("*.gpu", "*.ga10b", "*.gv11b", "gpu-gpc-0")
# Orin modules start to throttle at 99 C.
_THROTTLE_CELSIUS = 97
_POWERED_OFF_CELSIUS = -256
# A module's power is the sum over the first of these sets that it has. They supply all other rails.
_TOTAL_POWER_RAILS = (("VIN",), ("VDD_IN",), ("VDD_GPU_SOC", "VDD_CPU_CV", "VIN_SYS_5V0"))


class BoardTelemetry(NamedTuple):
    """One telemetry sample. A field is None if the device does not report it."""

    clock_mhz: float | None = None
    celsius: float | None = None
    watts: float | None = None
    is_throttled: bool = False


class Board:
    """The base class, used for a device without telemetry."""

    def get_power_mode(self) -> str | None:
        return None

    def read(self) -> BoardTelemetry:
        return BoardTelemetry()


def detect_board(machine: Machine, *, uses_gpu: bool) -> Board:
    """Return the telemetry source for `machine`."""
    if machine.is_jetson:
        return Jetson(machine.root)
    return DiscreteGpu() if uses_gpu else Board()


class Jetson(Board):
    """A Jetson module, read through sysfs and nvpmodel's files under `root`."""

    def __init__(self, root: Path) -> None:
        self._root = root
        nodes = (
            node
            for name in _GPU_DEVFREQ_PATTERNS
            for node in root.glob(f"sys/class/devfreq/{name}")
        )
        self._devfreq_directory = next(nodes, root / "sys/class/devfreq/gpu")
        self._thermal_zones = self._find_thermal_devices("thermal_zone", "(gpu|tj)")
        self._cooling_devices = self._find_thermal_devices("cooling_device", ".*(devfreq|cpufreq)")
        labels = root.glob("sys/bus/i2c/drivers/ina*/*/hwmon/hwmon*/in[0-3]_label")
        rails = {read_text(label).strip(): label for label in labels}
        for chip in root.glob("sys/bus/i2c/drivers/ina238/*/hwmon/hwmon*"):  # Thor's power monitor
            rails["VIN"] = chip / "in1_label"
        total_rails = next((names for names in _TOTAL_POWER_RAILS if set(names) <= set(rails)), ())
        self._rail_labels = [rails[name] for name in total_rails]

    def get_mode_name(self) -> str | None:
        """Return the nvpmodel mode's name, or None if its status file is unreadable."""
        status = re.search(r"pmode:(\d+)", read_text(self._root / "var/lib/nvpmodel/status"))
        if status is None:
            return None
        pattern = rf"^\s*<\s*POWER_MODEL\s+ID={int(status[1])}\s+NAME=([^\s>]+)"
        match = re.search(pattern, read_text(self._root / "etc/nvpmodel.conf"), re.MULTILINE)
        return match[1] if match else f"mode {int(status[1])}"

    def has_pinned_clocks(self) -> bool:
        return self._read_clock_mhz("min") == self._read_clock_mhz("max") is not None

    def get_power_mode(self) -> str:
        """Describe the power mode: by name, or without nvpmodel's files by the maximum clock."""
        name = (
            self.get_mode_name() or f"unnamed, GPU up to {self._read_clock_mhz('max') or '?'} MHz"
        )
        return f"{name}, clocks pinned" if self.has_pinned_clocks() else name

    def read(self) -> BoardTelemetry:
        temperatures = [read_number(zone / "temp", 1e-3) for zone in self._thermal_zones]
        celsius = max(
            (value for value in temperatures if value and value > _POWERED_OFF_CELSIUS),
            default=None,
        )
        is_cooling_active = any(
            read_number(device / "cur_state") for device in self._cooling_devices
        )
        rail_watts = [_read_rail_watts(rail) for rail in self._rail_labels]
        watts = sum(filter(None, rail_watts)) if rail_watts and None not in rail_watts else None
        is_throttled = is_cooling_active or (celsius or 0) >= _THROTTLE_CELSIUS
        return BoardTelemetry(self._read_clock_mhz("cur"), celsius, watts, is_throttled)

    def _read_clock_mhz(self, prefix: str) -> int | None:
        mhz = read_number(self._devfreq_directory / f"{prefix}_freq", 1e-6)
        return None if mhz is None else round(mhz)

    def _find_thermal_devices(self, kind: str, pattern: str) -> list[Path]:
        devices = self._root.glob(f"sys/class/thermal/{kind}*")
        return [path for path in devices if re.match(pattern, read_text(path / "type").lower())]


def _read_rail_watts(label: Path) -> float | None:
    chip, channel = label.parent, label.name[2]
    if (chip / f"power{channel}_input").exists():
        return read_number(chip / f"power{channel}_input", 1e-6)
    volts, amps = (read_number(chip / f"{kind}{channel}_input", 1e-3) for kind in ("in", "curr"))
    return None if volts is None or amps is None else volts * amps


class DiscreteGpu(Board):
    """A discrete GPU, read through NVML.

    Reports nothing if there are several GPUs, because NVML does not show which one CUDA uses.
    """

    def __init__(self) -> None:
        self._handle = None
        with contextlib.suppress(pynvml.NVMLError):
            pynvml.nvmlInit()
            if pynvml.nvmlDeviceGetCount() == 1:
                self._handle = pynvml.nvmlDeviceGetHandleByIndex(0)

    def get_power_mode(self) -> str | None:
        milliwatts = self._query_nvml(pynvml.nvmlDeviceGetPowerManagementLimit)
        return milliwatts and f"{milliwatts / 1000:g} W limit"

    def read(self) -> BoardTelemetry:
        milliwatts = self._query_nvml(pynvml.nvmlDeviceGetPowerUsage)
        reasons = self._query_nvml(pynvml.nvmlDeviceGetCurrentClocksEventReasons) or 0
        thermal_mask = (
            pynvml.nvmlClocksEventReasonSwThermalSlowdown
            | pynvml.nvmlClocksEventReasonHwThermalSlowdown
        )
        # nvmlDeviceGetTemperature is to be removed in CUDA 14. Old drivers lack its replacement.
        get_temperature = getattr(pynvml, "nvmlDeviceGetTemperature", None)
        get_temperature = get_temperature or pynvml.nvmlDeviceGetTemperatureV
        return BoardTelemetry(
            clock_mhz=self._query_nvml(pynvml.nvmlDeviceGetClockInfo, pynvml.NVML_CLOCK_SM),
            celsius=self._query_nvml(get_temperature, pynvml.NVML_TEMPERATURE_GPU),
            watts=milliwatts and milliwatts / 1000,
            is_throttled=bool(reasons & thermal_mask),
        )

    def _query_nvml(self, query: Callable[..., Any], *arguments: int) -> Any:
        """Return the result of `query` for this GPU, or None if NVML cannot answer."""
        with contextlib.suppress(pynvml.NVMLError):
            return None if self._handle is None else query(self._handle, *arguments)
        return None
