import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from edgenas.runner.onnxruntime_backend import open_session
from edgenas.runner.tensorrt.bindings import load_bindings
from edgenas.runner.tensorrt.builder import BuildOptions, build_engine
from edgenas.runner.tensorrt.engine import Engine
from tests.support.bundles import convert_test_network


@pytest.mark.parametrize("can_capture", [True, False])
def test_engine_handles_batch_changes_and_threads_and_frees_resources(tensorrt, can_capture):
    model, bindings = convert_test_network(max_batch=4).SerializeToString(), load_bindings()
    driver, session = bindings.trt.driver, open_session(model, 1)
    driver.can_capture = can_capture
    engine = Engine(build_engine(bindings, model, BuildOptions("fp32", 4)), 4)
    rng = np.random.default_rng(0)
    batches = [rng.random((size, 3, 13, 21), np.float32) for size in (1, 1, 1, 4, 2, 2, 2, 1, 1, 1)]
    with ThreadPoolExecutor(3) as pool:
        outputs = [*map(engine.run, batches), *pool.map(engine.run, batches)]
    for batch, (output,) in zip(batches * 2, outputs, strict=True):
        np.testing.assert_allclose(output, session.run(None, {"input": batch})[0], atol=1e-4)
    assert (driver.graph_launch_count >= 6) == can_capture
    for _ in range(2):  # the second call at a batch size captures the CUDA graph
        assert engine.measure_gpu_ms(batches[0]) > 1
    assert engine.uses_cuda_graph == can_capture
    del engine
    gc.collect()
    assert not driver.resources
