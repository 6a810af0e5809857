"""Board telemetry, from simulated sysfs files and NVML replies."""

import pynvml
import pytest

from edgenas.device.board import BoardTelemetry, DiscreteGpu, Jetson
from tests.support.hardware import (
    AGX_ORIN,
    POWER_MODE_FILE,
    create_clock_files,
    create_rail_files,
    create_thermal_zone_files,
    write_tree,
)

ORIN_NANO = {
    POWER_MODE_FILE: "pmode:0001 fmode:quiet",
    "etc/nvpmodel.conf": "< POWER_MODEL ID=1 NAME=25W >\n< POWER_MODEL ID=10 NAME=OTHER >",
    **create_clock_files("sys/class/devfreq/17000000.ga10b", 918, 918, 918),
    **create_thermal_zone_files(("GPU-therm", -256000), ("tj-therm", 99000)),
    **create_rail_files(
        "sys/bus/i2c/drivers/ina3221/1-0040/hwmon/hwmon3",
        ("VDD_IN", 5000, 1016),
        ("VDD_CPU_GPU_CV", 5000, 200),
    ),
}
THOR = {
    **create_clock_files("sys/class/devfreq/gpu-nvd-0", 100, 100, 100),
    **create_clock_files("sys/class/devfreq/gpu-gpc-0", 1386, 315, 1575),
    **create_rail_files("sys/bus/i2c/drivers/ina3221/2-0040/hwmon/hwmon4", ("VDD_GPU", 20000, 900)),
    "sys/bus/i2c/drivers/ina238/2-0044/hwmon/hwmon5/power1_input": 41_500_000,
}


@pytest.mark.parametrize(
    ("files", "power_mode", "expected_telemetry"),
    [
        (AGX_ORIN, "MODE_30W", BoardTelemetry(408, 46.5, 12.0, False)),
        (ORIN_NANO, "25W, clocks pinned", BoardTelemetry(918, 99.0, 5.08, True)),
        (THOR, "unnamed, GPU up to 1575 MHz", BoardTelemetry(1386, None, 41.5, False)),
        ({}, "unnamed, GPU up to ? MHz", BoardTelemetry()),
    ],
)
def test_jetson_reads_power_mode_and_telemetry(tmp_path, files, power_mode, expected_telemetry):
    board = Jetson(write_tree(tmp_path, files))
    assert board.get_power_mode() == power_mode
    assert tuple(board.read()) == pytest.approx(tuple(expected_telemetry))


def test_discrete_gpu_tolerates_unsupported_queries(monkeypatch):
    def raise_not_supported(*arguments):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)

    replies = {"Init": 0, "DeviceGetCount": 1, "DeviceGetHandleByIndex": "gpu"}
    replies |= {"DeviceGetPowerManagementLimit": 250_000, "DeviceGetClockInfo": 1800}
    replies |= {"DeviceGetTemperature": 84, "DeviceGetCurrentClocksEventReasons": 0x20}
    for name, reply in replies.items():
        monkeypatch.setattr(pynvml, f"nvml{name}", lambda *arguments, reply=reply: reply)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetPowerUsage", raise_not_supported)
    gpu = DiscreteGpu()
    assert (gpu.get_power_mode(), gpu.read()) == (
        "250 W limit",
        BoardTelemetry(1800, 84, None, True),
    )
