import numpy as np
import pytest

from edgenas.core.progress import ProgressReporter
from edgenas.device.detection import Machine
from edgenas.device.profiles import load_profile
from edgenas.measurement.backend import BenchmarkModel
from edgenas.measurement.backends.onnxruntime import OnnxRuntimeBackend
from edgenas.measurement.board_monitor import BoardMonitor
from edgenas.measurement.cache import compute_graph_key
from edgenas.measurement.factory import create_backend
from edgenas.measurement.meter import LatencyMeter
from edgenas.measurement.reference import build_reference_model
from edgenas.onnx_graph.conversion import convert_image_model
from edgenas.spaces.edge.space import EdgeSpace
from edgenas.tasks.classification.spec import ClassificationSpec
from edgenas.tasks.registry import create_task
from tests.support.memory import create_fake_guard

MACHINE = Machine("Some CPU")


class SimulatedBackend(OnnxRuntimeBackend):
    """The reference takes 1 ms and any other model 2 ms, multiplied by `slowdown`."""

    def __init__(self, **conditions):
        monitor = BoardMonitor(MACHINE, ProgressReporter(), uses_gpu=False)
        super().__init__(MACHINE.cpu, load_profile("cpu").latency, monitor)
        self.conditions = self.conditions.model_copy(update=conditions)
        self.slowdown, self.slowdown_growth, self.model_call_count = 1.0, 1.0, 0

    def load_model(self, model):
        is_reference = model is build_reference_model()

        def time_calls(call_count):
            self.slowdown *= self.slowdown_growth
            self.model_call_count += 0 if is_reference else call_count
            return np.full(call_count, (1 if is_reference else 2) * self.slowdown)

        return time_calls


def build_network(architecture, seed=0):
    return create_task(ClassificationSpec(class_count=10)).build_model(architecture, seed)


def create_model(width=8, seed=0, size=8):
    network = build_network({"stem": {"width": 8}, "stages": [{"width": width}]}, seed)
    return BenchmarkModel(convert_image_model(network, (size, size)))


def test_measure_corrects_and_reports_drift():
    backend = SimulatedBackend()
    meter = LatencyMeter(backend)
    backend.slowdown, backend.slowdown_growth = 1.5, 1.002
    latency = meter.measure(create_model(), create_fake_guard(), careful=True)
    assert latency.p50 == pytest.approx(2, rel=0.005)
    assert latency.drift > 1.5


def test_measure_uses_the_cache_only_for_the_same_graph_and_conditions():
    def is_cache_miss(model, careful=False, **conditions):
        backend = SimulatedBackend(**conditions)
        assert LatencyMeter(backend).measure(model, create_fake_guard(), careful=careful).p50 == 2
        return backend.model_call_count > 0

    model = create_model()
    assert is_cache_miss(model)
    assert not is_cache_miss(create_model(seed=1))
    assert is_cache_miss(model, careful=True)
    assert is_cache_miss(create_model(width=16)) and is_cache_miss(create_model(size=9))
    for changed_conditions in [
        {"device": "Another CPU"},
        {"runtime_version": "2"},
        {"precision": "fp16"},
        {"threads": 2},
        {"power_mode": "MAXN"},
    ]:
        assert is_cache_miss(model, **changed_conditions)


def test_cache_rescales_latencies_and_ignores_a_truncated_line(tmp_path):
    model, guard = create_model(), create_fake_guard()
    LatencyMeter(SimulatedBackend()).measure(model, guard, careful=False)
    (path,) = (tmp_path / "cache/latency").iterdir()
    path.write_text(path.read_text() + '\n{"graph": "' + compute_graph_key(model.model))
    meter = LatencyMeter(SimulatedBackend(), reference_ms=3)
    assert meter.measure(model, guard, careful=False).p50 == 6
    assert meter.backend.model_call_count == 0


@pytest.mark.slow
def test_edge_space_latencies_span_a_factor_of_100():
    """The true range is over ten times wider, so load on the machine cannot fail this test."""
    space = EdgeSpace([(16, 16), (32, 32)], 8)
    meter = LatencyMeter(create_backend(load_profile("cpu").latency, MACHINE, ProgressReporter()))

    def measure_ms(genotype):
        network = build_network(space.get_architecture(genotype))
        model = BenchmarkModel(convert_image_model(network, network.input_size))
        return meter.measure(model, create_fake_guard(), careful=False).p50

    largest = space.canonicalize((1, 0, 0, 5, 0, 1, *[8, 3, 0, 2, 0, 0] * 4))
    assert measure_ms(largest) > 100 * measure_ms(space.list_smallest_genotypes()[0])
