import numpy as np

from edgenas.core.records import GpuTiming, Latency
from edgenas.measurement.timing import QUICK, combine_latencies, time_against_reference


def test_time_against_reference_extends_noisy_timings_and_discards_warm_up():
    def count_timed_calls(noise_std):
        rng, cold_start_ms = np.random.default_rng(0), [50.0]

        def time_calls(call_count):
            latency_ms = cold_start_ms.pop() if cold_start_ms else np.exp(rng.normal(0, noise_std))
            return np.full(call_count, latency_ms)

        latency = time_against_reference(lambda: time_calls, lambda: np.ones, 1.0, QUICK)
        assert latency.p50 <= latency.p95 <= latency.p99 < 5
        return latency.calls

    assert count_timed_calls(0.3) > count_timed_calls(0.0)


def test_combine_latencies_weights_each_graph_by_its_calls():
    gpu = GpuTiming(compute_ms=0.5, cuda_graph=True, energy_mj=2, build_s=10)
    first = Latency(p50=4, p95=5, p99=6, calls=30, drift=1.1, gpu=gpu)
    second = Latency(p50=1, p95=2, p99=3, calls=90, drift=1.2, gpu=gpu)
    assert combine_latencies([(first, 1)]) is first
    assert combine_latencies([(first, 2)]).p50 == 8
    combined_gpu = GpuTiming(compute_ms=5.5, cuda_graph=True, energy_mj=22, build_s=20)
    expected = Latency(p50=14, p95=25, p99=36, calls=30, drift=1.2, gpu=combined_gpu)
    assert combine_latencies([(first, 1), (second, 10)]) == expected
    assert combine_latencies([(first, 1), (second.model_copy(update={"gpu": None}), 1)]).gpu is None
