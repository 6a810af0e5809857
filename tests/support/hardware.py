"""Test doubles of a Jetson: its system files, and the TensorRT and CUDA in `doubles/`."""

import ctypes
import json
import os
import sys
from pathlib import Path

from edgenas.runner.tensorrt import bindings, cuda

DOUBLES_DIRECTORY = Path(__file__).parent / "doubles"
_POWER_MONITOR_DIRECTORY = "sys/bus/i2c/drivers/ina3221"
GPU_CLOCK_DIRECTORY, POWER_MODE_FILE = "sys/class/devfreq/17000000.gpu", "var/lib/nvpmodel/status"
GPU_TEMPERATURE_FILE = "sys/class/thermal/thermal_zone1/temp"
GPU_COOLING_STATE_FILE = "sys/class/thermal/cooling_device3/cur_state"


def create_rail_files(chip, *channels):
    """Return the files of a power monitor, from (label, millivolts, milliamps) channels."""
    files = {}
    for number, (label, millivolts, milliamps) in enumerate(channels, 1):
        files[f"{chip}/in{number}_label"] = label
        files[f"{chip}/in{number}_input"] = millivolts
        files[f"{chip}/curr{number}_input"] = milliamps
    return files | {f"{chip}/in7_label": "sum of shunt voltages"}


def create_thermal_zone_files(*readings):
    """Return the files of thermal zones, from (type, millidegrees) or (type,) readings."""
    return {
        f"sys/class/thermal/thermal_zone{number}/{name}": value
        for number, reading in enumerate(readings)
        for name, value in zip(("type", "temp"), reading, strict=False)
    }


def create_clock_files(node, current_mhz, min_mhz, max_mhz):
    """Return the files of a devfreq node."""
    values = {"cur": current_mhz, "min": min_mhz, "max": max_mhz}
    return {f"{node}/{name}_freq": mhz * 10**6 for name, mhz in values.items()}


# The paths and formats follow published listings from real boards. The readings are synthetic.
AGX_ORIN = {
    "proc/device-tree/model": "NVIDIA Jetson AGX Orin Developer Kit\0",
    "proc/device-tree/compatible": "nvidia,p3737-0000+p3701-0005\0nvidia,tegra234\0",
    "etc/nv_tegra_release": "# R36 (release), REVISION: 4.3, GCID: 38968081, BOARD: generic",
    POWER_MODE_FILE: "pmode:0002",
    "etc/nvpmodel.conf": "# < POWER_MODEL ID=2 NAME=mode_name >\n< POWER_MODEL ID=0 NAME=MAXN >\n"
    "< POWER_MODEL ID=2 NAME=MODE_30W >\n< PM_CONFIG DEFAULT=2 >",
    **create_clock_files(GPU_CLOCK_DIRECTORY, 408, 306, 612),
    **create_thermal_zone_files(
        ("cpu-thermal", 51000), ("gpu-thermal", 46500), ("cv0-thermal",), ("tj-thermal",)
    ),
    "sys/class/thermal/cooling_device0/type": "pwm-fan",
    "sys/class/thermal/cooling_device0/cur_state": 2,
    "sys/class/thermal/cooling_device3/type": "devfreq-17000000.gpu",
    GPU_COOLING_STATE_FILE: 0,
    **create_rail_files(
        f"{_POWER_MONITOR_DIRECTORY}/1-0040/hwmon/hwmon1",
        ("VDD_GPU_SOC", 20000, 300),
        ("VDD_CPU_CV", 20000, 100),
        ("VIN_SYS_5V0", 5000, 800),
    ),
    **create_rail_files(
        f"{_POWER_MONITOR_DIRECTORY}/1-0041/hwmon/hwmon2",
        ("NC", 0, 0),
        ("VDDQ_VDD2_1V8AO", 5000, 160),
    ),
}


def write_tree(root, files):
    """Write `files` (content by relative path) under `root`, and return `root`."""
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        terminator = "" if "device-tree" in name else "\n"
        # An atomic replacement, because a reader of the real file never sees a partial write.
        (root / "new").write_text(f"{content}{terminator}")
        (root / "new").replace(root / name)
    return root


class TensorRTDouble:
    """Makes `import tensorrt` load the double, in this process and in child processes."""

    def __init__(self, directory, monkeypatch):
        self.directory, self._settings_file = directory, directory / "settings.json"
        self._settings = {"version": "10.3.0", "multiprocessors": 16, "slowdown": 1, "faults": {}}
        self._real_cdll = ctypes.CDLL
        monkeypatch.setattr(ctypes, "CDLL", ctypes.CDLL)  # undoes the double's patch at teardown
        monkeypatch.setenv("TENSORRT_DOUBLE", str(self._settings_file))
        monkeypatch.setenv("PYTHONPATH", str(DOUBLES_DIRECTORY), prepend=os.pathsep)
        monkeypatch.syspath_prepend(DOUBLES_DIRECTORY)
        self.configure(test_pid=os.getpid())

    def configure(self, **settings):
        """Update the settings and unload the double, to simulate another board or a new process."""
        self._settings |= settings
        self._settings_file.write_text(json.dumps(self._settings))
        self.unload()

    def inject_faults(self, *faults):
        """Set the fault of each next build: "error", "crash", "hang", "hog", "wrong" or None."""
        self.configure(faults=dict(enumerate(faults, len(self.list_builds()) + 1)))

    def unload(self):
        ctypes.CDLL = self._real_cdll
        sys.modules.pop("tensorrt", None)
        bindings.load_bindings.cache_clear()
        cuda.open_gpu.cache_clear()

    def list_builds(self):
        """Return the record of each build so far, in any process."""
        log = self._settings_file.with_name("builds.jsonl")
        return [json.loads(line) for line in log.read_text().splitlines()] if log.exists() else []
