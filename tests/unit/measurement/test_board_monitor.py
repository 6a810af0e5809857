import pytest

from edgenas.core.errors import DeviceStateError
from edgenas.core.progress import ProgressReporter
from edgenas.device.board import Jetson
from edgenas.device.detection import detect_machine
from edgenas.measurement import board_monitor
from edgenas.measurement.board_monitor import BoardMonitor
from tests.support.hardware import (
    AGX_ORIN,
    GPU_CLOCK_DIRECTORY,
    GPU_COOLING_STATE_FILE,
    GPU_TEMPERATURE_FILE,
    POWER_MODE_FILE,
    create_clock_files,
    write_tree,
)


@pytest.fixture
def monitor(tmp_path):
    machine = detect_machine(write_tree(tmp_path, AGX_ORIN))
    return BoardMonitor(machine, ProgressReporter(), uses_gpu=True)


@pytest.mark.parametrize(
    "throttled_files", [{GPU_COOLING_STATE_FILE: 3}, {GPU_TEMPERATURE_FILE: 99000}]
)
def test_run_unthrottled_waits_for_cooldown_and_repeats_a_throttled_timing(
    monitor, tmp_path, monkeypatch, capsys, throttled_files
):
    monkeypatch.setattr(board_monitor.time, "sleep", lambda seconds: write_tree(tmp_path, AGX_ORIN))
    attempt_count = 0

    def run_timing(sample_telemetry):
        nonlocal attempt_count
        assert not Jetson(tmp_path).read().is_throttled
        attempt_count += 1
        loaded_files = {f"{GPU_CLOCK_DIRECTORY}/cur_freq": 612 * 10**6}
        write_tree(tmp_path, throttled_files if attempt_count == 1 else loaded_files)
        sample_telemetry()
        return attempt_count

    write_tree(tmp_path, throttled_files)
    result, state = monitor.run_unthrottled(run_timing)
    assert (result, state.power_mode, state.clock_mhz, state.celsius) == (2, "MODE_30W", 612, 46.5)
    assert "throttling" in capsys.readouterr().err


def test_run_unthrottled_raises_after_the_cooldown_timeout(monitor, tmp_path, monkeypatch):
    monkeypatch.setattr(board_monitor, "_COOLDOWN_TIMEOUT_S", 0)
    with pytest.raises(DeviceStateError, match="still throttling"):
        monitor.run_unthrottled(lambda sample: write_tree(tmp_path, {GPU_COOLING_STATE_FILE: 1}))


@pytest.mark.parametrize(
    "changed_files",
    [{POWER_MODE_FILE: "pmode:0000"}, create_clock_files(GPU_CLOCK_DIRECTORY, 612, 612, 612)],
)
def test_run_unthrottled_raises_if_the_power_mode_changes(monitor, tmp_path, changed_files):
    with pytest.raises(DeviceStateError, match="was MODE_30W and is now"):
        monitor.run_unthrottled(lambda sample: write_tree(tmp_path, changed_files))
