"""The timing protocol on a CPU, and summaries of timings.

The model and a reference model are timed in alternating rounds, so that drift in the CPU's speed
cancels.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, count, islice
from typing import Any

import numpy as np

from edgenas.core.records import GpuTiming, Latency

TimingFunction = Callable[[int], np.ndarray]
"""Makes the given number of synchronous calls of a loaded model, and returns each call's ms."""


@dataclass(frozen=True)
class TimingConfig:
    """The duration and the stopping rule of a measurement."""

    warm_up_ms: float
    round_ms: float
    min_rounds: int
    max_rounds: int
    tolerance: float
    """The measurement stops once the median's relative standard error is at most this."""
    rounds_per_load: int
    """The addresses of a runtime's buffers affect its speed, so a careful timing reloads."""


QUICK = TimingConfig(5, 3, min_rounds=5, max_rounds=15, tolerance=0.01, rounds_per_load=15)
CAREFUL = TimingConfig(10, 6, min_rounds=30, max_rounds=90, tolerance=0.003, rounds_per_load=6)

_MIN_CALLS_PER_ROUND = 3
_MAX_TIMED_MS = 10_000
_MEDIAN_ERROR_PER_MAD = 1.4826 * 1.2533  # for normally distributed noise


def time_against_reference(
    load_model: Callable[[], TimingFunction],
    load_reference: Callable[[], TimingFunction],
    reference_ms: float,
    config: TimingConfig,
) -> Latency:
    """Return the model's latency at the CPU speed at which the reference takes `reference_ms`."""
    rounds_ms: list[np.ndarray] = []
    drifts: list[float] = []
    loads = (_load_and_time_rounds(load_model, load_reference, config) for _ in count())
    for times_ms, current_reference_ms in islice(chain.from_iterable(loads), config.max_rounds):
        drifts.append(current_reference_ms / reference_ms)
        rounds_ms.append(times_ms / drifts[-1])
        has_min_rounds = len(rounds_ms) >= config.min_rounds
        if has_min_rounds and _compute_relative_error(rounds_ms) <= config.tolerance:
            break
        if sum(round_ms.sum() for round_ms in rounds_ms) > _MAX_TIMED_MS:
            break
    return summarize_timings(np.concatenate(rounds_ms), drift=float(np.median(drifts)))


def time_reference(load_reference: Callable[[], TimingFunction]) -> float:
    """Return the reference model's current median latency in ms."""
    medians_ms = []
    for _ in range(CAREFUL.min_rounds // CAREFUL.rounds_per_load):
        timer = _RoundTimer(load_reference(), CAREFUL)
        medians_ms += [np.median(timer.time_round()) for _ in range(CAREFUL.rounds_per_load)]
    return float(np.median(medians_ms))


def summarize_timings(calls_ms: np.ndarray, **fields: Any) -> Latency:
    """Return the percentiles of `calls_ms`. `fields` are the Latency's other fields."""
    p50, p95, p99 = np.percentile(calls_ms, [50, 95, 99]).tolist()
    return Latency(p50=p50, p95=p95, p99=p99, calls=len(calls_ms), **fields)


def combine_latencies(weighted: Sequence[tuple[Latency, float]]) -> Latency:
    """Return the latency of one image, from each graph's (latency, calls per image).

    Percentiles, GPU time and energy are weighted sums, and build times are summed. `calls` is the
    smallest sample size. `drift` and `board` are those of the graph that takes the most time.
    """
    dominant, weight = max(weighted, key=lambda pair: pair[0].p50 * pair[1])
    if len(weighted) == 1 and weight == 1:
        return dominant
    percentiles = {
        name: sum(getattr(latency, name) * weight for latency, weight in weighted)
        for name in ("p50", "p95", "p99")
    }
    gpu_timings = [(latency.gpu, weight) for latency, weight in weighted if latency.gpu]
    return Latency(
        **percentiles,
        calls=min(latency.calls for latency, _ in weighted),
        drift=dominant.drift,
        gpu=_combine_gpu_timings(gpu_timings) if len(gpu_timings) == len(weighted) else None,
        board=dominant.board,
    )


def _combine_gpu_timings(weighted: Sequence[tuple[GpuTiming, float]]) -> GpuTiming:
    energies_mj = [gpu.energy_mj * weight for gpu, weight in weighted if gpu.energy_mj is not None]
    return GpuTiming(
        compute_ms=sum(gpu.compute_ms * weight for gpu, weight in weighted),
        cuda_graph=all(gpu.cuda_graph for gpu, _ in weighted),
        energy_mj=sum(energies_mj) if len(energies_mj) == len(weighted) else None,
        build_s=round(sum(gpu.build_s for gpu, _ in weighted), 1),
    )


def _load_and_time_rounds(
    load_model: Callable[[], TimingFunction],
    load_reference: Callable[[], TimingFunction],
    config: TimingConfig,
) -> Iterator[tuple[np.ndarray, float]]:
    """Yield each round's call times, and the reference's median ms around that round.

    The model is loaded once, and freed when the generator ends.
    """
    model, reference = _RoundTimer(load_model(), config), _RoundTimer(load_reference(), config)
    before_ms = np.median(reference.time_round())
    for _ in range(config.rounds_per_load):
        times_ms, after_ms = model.time_round(), np.median(reference.time_round())
        yield times_ms, math.sqrt(before_ms * after_ms)
        before_ms = after_ms


class _RoundTimer:
    """Warms a model up, and then times it in rounds of about `config.round_ms`."""

    def __init__(self, time_calls: TimingFunction, config: TimingConfig) -> None:
        self._time_calls = time_calls
        times_ms = time_calls(2)
        while times_ms.sum() < config.warm_up_ms:
            times_ms = np.concatenate([times_ms, time_calls(len(times_ms))])
        self._calls_per_round = max(_MIN_CALLS_PER_ROUND, round(config.round_ms / times_ms.min()))

    def time_round(self) -> np.ndarray:
        # The first call refills the CPU caches after the other model's round, and is discarded.
        return self._time_calls(self._calls_per_round + 1)[1:]


def _compute_relative_error(rounds_ms: list[np.ndarray]) -> float:
    """Return the relative standard error of the median of the rounds' medians."""
    log_medians = np.log([np.median(times_ms) for times_ms in rounds_ms])
    median_deviation = np.median(np.abs(log_medians - np.median(log_medians)))
    return float(_MEDIAN_ERROR_PER_MAD * median_deviation / math.sqrt(len(log_medians)))
