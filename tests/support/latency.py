"""A simulated device whose latency is a function of the ONNX graph."""

from edgenas.core.records import Latency
from edgenas.measurement.meter import LatencyMeter
from edgenas.onnx_graph.analysis import count_macs_by_node


def create_latency(latency_ms):
    return Latency(p50=latency_ms, p95=latency_ms, p99=latency_ms, calls=1, drift=1)


def estimate_latency_from_macs(model, careful):
    """Return 1 ms per million multiply-adds."""
    return sum(count_macs_by_node(model).values()) / 1e6


def simulate_device(monkeypatch, estimate_ms=estimate_latency_from_macs):
    """Make every LatencyMeter return `estimate_ms(model, careful)` instead of timing the model."""

    def measure(self, benchmark_model, guard, careful):
        return create_latency(estimate_ms(benchmark_model.model, careful))

    monkeypatch.setattr(LatencyMeter, "measure", measure)
