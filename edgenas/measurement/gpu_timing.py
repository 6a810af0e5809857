"""The timing protocol on a GPU. It records the board's state, and applies no drift correction."""

from typing import Protocol

import numpy as np

from edgenas.core.records import GpuTiming, Latency
from edgenas.measurement.board_monitor import BoardMonitor, TelemetrySampler
from edgenas.measurement.timing import summarize_timings
from edgenas.runner import timing

# A quick timing lasts as long as the build did, within this range: it is a small part of a probe
# that builds an engine, but most of a probe that builds nothing.
_QUICK_TIMING_RANGE_S = 0.1, 0.75
_COMPUTE_TIMING_FRACTION = 0.25


class LoadedModel(Protocol):
    """A model on the GPU. Both timings return the milliseconds of each call."""

    @property
    def uses_cuda_graph(self) -> bool: ...

    def time_calls(self, duration_s: float, sample_telemetry: TelemetrySampler) -> np.ndarray:
        """Time synchronous calls on the host's clock, including the copies."""

    def time_compute(self, duration_s: float, sample_telemetry: TelemetrySampler) -> np.ndarray:
        """Time the computation alone, between CUDA events."""


def time_on_gpu(
    model: LoadedModel, monitor: BoardMonitor, *, careful: bool, build_s: float = 0
) -> Latency:
    """Return the latency of `model`, with its GPU time, its energy and the board's state."""
    quick_s = float(np.clip(build_s, *_QUICK_TIMING_RANGE_S))
    duration_s = timing.FULL_TIMING_S if careful else quick_s
    calls_ms, board = monitor.run_unthrottled(lambda sample: model.time_calls(duration_s, sample))
    compute_ms, _ = monitor.run_unthrottled(
        lambda sample: model.time_compute(_COMPUTE_TIMING_FRACTION * duration_s, sample)
    )
    gpu = GpuTiming(
        compute_ms=float(np.median(compute_ms)),
        cuda_graph=model.uses_cuda_graph,
        energy_mj=board.watts and board.watts * float(calls_ms.mean()),
        build_s=round(build_s, 1),
    )
    return summarize_timings(calls_ms, gpu=gpu, board=board)
