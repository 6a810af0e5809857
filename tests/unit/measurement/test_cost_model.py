import numpy as np
import pytest

from edgenas.algorithms.cultural.domain import Domain
from edgenas.algorithms.cultural.problem import Problem
from edgenas.measurement.cost_model import WorkloadLatencyModel
from edgenas.onnx_graph.analysis import count_macs_by_node
from edgenas.onnx_graph.conversion import convert_image_model
from edgenas.spaces.edge.space import EdgeSpace
from edgenas.tasks.classification.spec import ClassificationSpec
from edgenas.tasks.registry import create_task


def simulate_gpu_latency_ms(architecture):
    """Return a latency unlike the prior: launches dominate, and compute time is quantized."""
    network = create_task(ClassificationSpec(class_count=2)).build_model(architecture)
    node_macs = count_macs_by_node(convert_image_model(network, network.input_size)).values()
    return 0.08 + sum(0.012 + 0.002 * np.ceil(macs / 1e6) for macs in node_macs)


@pytest.mark.slow
def test_latency_model_fits_another_device_from_ten_selected_measurements():
    space, rng = EdgeSpace([(64, 64), (128, 128)], 16), np.random.default_rng(1)
    genotypes = [space.sample_genotype(rng) for _ in range(70)]
    true_ms = {
        genotype: simulate_gpu_latency_ms(space.get_architecture(genotype))
        for genotype in genotypes
    }
    pool, held_out = list(true_ms)[:30], list(true_ms)[30:]
    domain = Domain(Problem(space.genes), WorkloadLatencyModel(space))
    for count in range(10):
        index = (
            domain.select_probe_by_variance_reduction(pool, np.ones(len(pool))) if count >= 3 else 0
        )
        genotype = pool.pop(index)
        domain.measured_ms[genotype] = true_ms[genotype]
    errors = (
        domain.predict_latencies_ms(held_out) / [true_ms[genotype] for genotype in held_out] - 1
    )
    assert np.mean(np.abs(errors) < 0.1) >= 0.9

    measurements = [(space.get_architecture(key), ms) for key, ms in domain.measured_ms.items()]
    warm_started_model = WorkloadLatencyModel(space, [*measurements, ({"space": "other"}, 1)])
    warm_started = Domain(Problem(space.genes), warm_started_model)
    assert warm_started.can_predict
    np.testing.assert_allclose(
        warm_started.predict_latencies_ms(held_out), domain.predict_latencies_ms(held_out)
    )
