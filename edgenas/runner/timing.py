"""The timing loop for a GPU, with trtexec's warm-up duration and minimum call count."""

from __future__ import annotations

import time
from typing import Callable

import numpy as np

WARM_UP_S = 0.2
FULL_TIMING_S = 3.0
_MIN_WARM_UP_CALLS = 2
_MIN_TIMED_CALLS = 10


def collect_timings(
    measure_ms: Callable[[], float], duration_s: float, period_s: float = 0
) -> np.ndarray:
    """Warm up, then call `measure_ms` for `duration_s` and return its results.

    Calls are back to back, or one every `period_s`.
    """
    phases = (min(WARM_UP_S, duration_s), _MIN_WARM_UP_CALLS), (duration_s, _MIN_TIMED_CALLS)
    for phase_s, min_calls in phases:
        start_time = time.perf_counter()
        times_ms: list[float] = []
        while len(times_ms) < min_calls or time.perf_counter() - start_time < phase_s:
            times_ms.append(measure_ms())
            if period_s:
                time.sleep(period_s - (time.perf_counter() - start_time) % period_s)
    return np.array(times_ms)


def time_calls(call: Callable[[], object], duration_s: float, period_s: float = 0) -> np.ndarray:
    """Return the milliseconds of each `call` on the host's clock. See `collect_timings`."""

    def measure_ms() -> float:
        start_time = time.perf_counter()
        call()
        return 1000 * (time.perf_counter() - start_time)

    return collect_timings(measure_ms, duration_s, period_s)
