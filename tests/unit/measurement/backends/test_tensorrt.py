"""The TensorRT backend and its child process, with the TensorRT double."""

import subprocess
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import onnx
import pytest

from edgenas.core.errors import EdgenasError, EngineBuildError
from edgenas.core.progress import ProgressReporter
from edgenas.device.detection import Machine
from edgenas.device.guard import InsufficientMemoryError
from edgenas.device.profiles import load_profile
from edgenas.measurement.backend import BenchmarkModel
from edgenas.measurement.backends import subprocess_proxy
from edgenas.measurement.backends.engine_host import EngineHost
from edgenas.measurement.backends.subprocess_proxy import SubprocessProxy
from edgenas.measurement.factory import create_backend
from edgenas.runner.tensorrt.builder import BuildOptions
from edgenas.runner.tensorrt.stored_engine import create_engine_files
from tests.support.bundles import convert_test_network, create_solid_frame, write_classifier_bundle
from tests.support.memory import GIB, MIB, create_fake_guard, create_host_guard


def create_tensorrt_backend():
    return create_backend(load_profile("cuda").latency, Machine("CPU"), ProgressReporter())


def test_child_modules_import_neither_torch_onnx_nor_scipy():
    code = """
import sys
sys.modules.update(torch=None, onnx=None, scipy=None)
from edgenas.measurement.backends import engine_host, subprocess_proxy
from edgenas.runner.registry import PREDICTORS, get_predictor_class
list(map(get_predictor_class, PREDICTORS))
"""
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.slow
def test_engine_predictor_predicts_checks_and_times_a_bundle(tensorrt, tmp_path):
    bundle = write_classifier_bundle(tmp_path / "bundle", resize="letterbox")
    backend, model = create_tensorrt_backend(), onnx.load(bundle / "model.onnx")
    with backend.build_engine(model, create_host_guard(), careful=False) as engine:
        latency = engine.measure_latency()
        assert latency.gpu.cuda_graph and latency.gpu.compute_ms < latency.p50
        models, plans = {"model": model.SerializeToString()}, {"model": engine.plan}
        for name, content in create_engine_files(models, plans, backend.platform, 1, None).items():
            (bundle / name).write_bytes(content)

        predictor = engine.open_bundle(bundle)
        assert (predictor.input_size, predictor.resize_mode) == ((8, 8), "letterbox")
        pixels, transform = predictor.preprocess(create_solid_frame("green", (8, 8)))
        assert predictor.predict_batch(pixels[None], [transform])[0].label == "green"
        np.testing.assert_allclose(predictor.compute_check_outputs(pixels[None]), [[0, 1, 0]])
        assert predictor.time_predictions(pixels[None]).p50 == pytest.approx(latency.p50)
        assert predictor.time_paced().calls == pytest.approx(180, abs=1)
        predictor.run_self_check(bundle)
        (bundle / "check.json").write_text('{"outputs": [[9, 9, 9]], "tolerance": 1}')
        with pytest.raises(EdgenasError, match="disagrees with PyTorch"):
            predictor.run_self_check(bundle)
    assert len(tensorrt.list_builds()) == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "error_type", "message"),
    [
        ("error", EngineBuildError, "Error Code 10: Could not find any implementation"),
        ("crash", EngineBuildError, r"crashed \(Segmentation fault\)"),
        ("hang", EngineBuildError, "hung"),
        ("hog", InsufficientMemoryError, "stopped at the memory limit"),
    ],
)
def test_failed_build_raises_and_ends_the_child(tensorrt, monkeypatch, fault, error_type, message):
    backend, model = create_tensorrt_backend(), convert_test_network(precision="fp16")
    guard = create_host_guard(create_host_guard().read().used_bytes + 800 * MIB)
    build_counts_at_release = []
    tensorrt.inject_faults(fault)

    class TimeoutAfterBuildStart:
        """A 0.5 s timeout that excludes the child's startup, which is slow on a busy machine."""

        def __lt__(self, elapsed_s):
            return elapsed_s > 0.5 and bool(tensorrt.list_builds())

    timeout_s = TimeoutAfterBuildStart() if fault == "hang" else 60
    monkeypatch.setattr(subprocess_proxy, "HEARTBEAT_TIMEOUT_S", timeout_s)
    with (
        pytest.raises(error_type, match=message),
        guard.register_cache(lambda: build_counts_at_release.append(len(tensorrt.list_builds()))),
    ):
        backend.measure_latency(BenchmarkModel(model), guard, None, careful=False)
    (build,) = tensorrt.list_builds()
    assert build_counts_at_release[0] == 0, "training memory is released before the build"
    assert 64 * MIB <= build["workspace"] <= 256 * MIB
    assert not Path(f"/proc/{build['pid']}").exists()


def test_proxy_charges_a_drop_in_free_memory_to_the_child_on_a_jetson(tensorrt):
    guard = create_fake_guard(2 * GIB, free_bytes=30 * GIB)
    guard.sensor.find_children = lambda: None
    model = convert_test_network().SerializeToString()

    def allocate_gpu_memory():
        guard.sensor.free_bytes -= GIB

    tensorrt.inject_faults("hang")
    host = SubprocessProxy(EngineHost, guard, allocate_gpu_memory, on_jetson=True)
    with closing(host), pytest.raises(InsufficientMemoryError, match="limit of 2"):
        host.call(EngineHost.build_engine, model, BuildOptions("fp32"))
    assert guard.sensor.free_bytes == 27 * GIB
