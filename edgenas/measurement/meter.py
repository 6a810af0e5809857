"""Cached latency measurement on one device, normalized to one reference latency."""

from edgenas.core.records import Latency
from edgenas.device.guard import MemoryGuard
from edgenas.measurement.backend import Backend, BenchmarkModel
from edgenas.measurement.cache import LatencyCache, compute_graph_key


class LatencyMeter:
    """A backend and its cache. Pass another meter's `reference_ms` for comparable latencies."""

    def __init__(self, backend: Backend, reference_ms: float | None = None) -> None:
        self.conditions = backend.conditions
        self.backend = backend
        self.cache = LatencyCache(backend.conditions)
        if reference_ms is None and (calibration_ms := backend.calibrate()):
            reference_ms = self.cache.record_calibration(calibration_ms)
        self.reference_ms = reference_ms

    def measure(
        self, benchmark_model: BenchmarkModel, guard: MemoryGuard, *, careful: bool
    ) -> Latency:
        """Return the model's latency. Only a quick measurement may come from the cache."""
        key = compute_graph_key(benchmark_model.model)
        latency = None if careful else self.cache.get(key, self.reference_ms)
        if latency is None:
            latency = self.backend.measure_latency(
                benchmark_model, guard, self.reference_ms, careful=careful
            )
            self.cache.put(key, self.reference_ms, latency, benchmark_model.architecture)
        return latency
