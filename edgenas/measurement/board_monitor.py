"""Ensures that a timing runs in one power mode and without thermal throttling."""

import statistics
import time
from collections.abc import Callable
from typing import TypeVar

from edgenas.core.errors import DeviceStateError
from edgenas.core.progress import ProgressReporter
from edgenas.core.records import BoardState
from edgenas.device.board import BoardTelemetry, detect_board
from edgenas.device.detection import Machine

ResultT = TypeVar("ResultT")
TelemetrySampler = Callable[[], None]
"""Records the board's telemetry. A timing calls it periodically while the board is under load."""

_COOLDOWN_TIMEOUT_S = 600
_COOLDOWN_POLL_S = 2
_MAX_ATTEMPTS = 3
# A Jetson's power readings lag the load by about 0.6 s.
_POWER_LAG_S = 1.0


class BoardMonitor:
    """Watches the board's telemetry. `power_mode` is the mode at construction."""

    def __init__(self, machine: Machine, progress: ProgressReporter, *, uses_gpu: bool) -> None:
        self._board = detect_board(machine, uses_gpu=uses_gpu)
        self.progress = progress
        self.power_mode = self._board.get_power_mode()

    def run_unthrottled(
        self, run_timing: Callable[[TelemetrySampler], ResultT]
    ) -> tuple[ResultT, BoardState]:
        """Return the result of `run_timing`, and the board's state while it ran.

        If the board throttles, waits for it to cool down and repeats the timing. Raises
        DeviceStateError if throttling persists or the power mode changes.
        """
        for _ in range(_MAX_ATTEMPTS):
            self._wait_for_cooldown()
            self._require_same_power_mode()
            result, samples = self._run_with_sampling(run_timing)
            if not any(sample.is_throttled for sample in (*samples.values(), self._board.read())):
                self._require_same_power_mode()
                return result, self._summarize_samples(samples)
        raise DeviceStateError(
            f"The board throttled during {_MAX_ATTEMPTS} consecutive timings, within seconds of "
            "cooling down. Check its fan, or choose a lower power mode."
        )

    def _run_with_sampling(
        self, run_timing: Callable[[TelemetrySampler], ResultT]
    ) -> tuple[ResultT, dict[float, BoardTelemetry]]:
        """Return the timing's result, and its telemetry samples by elapsed seconds."""
        samples: dict[float, BoardTelemetry] = {}
        start_time = time.perf_counter()

        def sample_telemetry() -> None:
            elapsed_s = time.perf_counter() - start_time
            samples[elapsed_s] = self._board.read()

        return run_timing(sample_telemetry), samples

    def _summarize_samples(self, samples: dict[float, BoardTelemetry]) -> BoardState:
        readings = list(samples.values()) or [self._board.read()]
        clocks_mhz = [reading.clock_mhz for reading in readings if reading.clock_mhz]
        watts = [
            sample.watts
            for elapsed_s, sample in samples.items()
            if sample.watts and elapsed_s > _POWER_LAG_S
        ]
        return BoardState(
            power_mode=self.power_mode,
            clock_mhz=statistics.median_high(clocks_mhz) if clocks_mhz else None,
            celsius=max((reading.celsius for reading in readings if reading.celsius), default=None),
            watts=statistics.mean(watts) if watts else None,
        )

    def _wait_for_cooldown(self) -> None:
        deadline = time.monotonic() + _COOLDOWN_TIMEOUT_S
        if self._board.read().is_throttled:
            self.progress.show_warning(
                "The board is throttling. Waiting for it to cool down before timing."
            )
        while self._board.read().is_throttled:
            if time.monotonic() > deadline:
                raise DeviceStateError(
                    f"The board is still throttling after {_COOLDOWN_TIMEOUT_S // 60} idle "
                    "minutes. Check its fan, and stop other programs that load it."
                )
            time.sleep(_COOLDOWN_POLL_S)
            self.progress.refresh()

    def _require_same_power_mode(self) -> None:
        current_mode = self._board.get_power_mode()
        if current_mode != self.power_mode:
            raise DeviceStateError(
                f"The power mode was {self.power_mode} and is now {current_mode}, and latencies "
                "from different modes are not comparable. Restore the mode with nvpmodel or "
                "jetson_clocks."
            )
