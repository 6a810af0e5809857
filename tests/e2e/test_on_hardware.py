"""Tests that need real hardware: `pytest -m jetson -s`, or `pytest -m cuda` on any NVIDIA GPU."""

import json
import re
import shutil
import subprocess
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
import torch

import edgenas
from edgenas.api.doctor import diagnose_machine
from edgenas.device.board import Jetson
from edgenas.device.detection import detect_machine
from edgenas.runner.errors import EngineError
from edgenas.runner.tensorrt import cuda
from tests.support.networks import BLOCKS, EVERY_OP
from tests.support.runs import QUICK_SEARCH

pytestmark = pytest.mark.slow

RESNET8_PATH = Path(__file__).parents[2] / "examples/resnet8.json"


@pytest.mark.cuda
def test_torch_profile_times_cuda_graphs_in_measure_and_search(color_dataset, tmp_path):
    kind, profile = "jetson" if detect_machine().is_jetson else "cuda", tmp_path / "torch.toml"
    profile.write_text(f'extends = "cuda-torch"\n[hardware]\nkind = "{kind}"')
    report = edgenas.measure(RESNET8_PATH, profile=profile)
    assert report["runtime"] == "torch"
    assert 0 < report["gpu"]["compute_ms"] < report["latency_ms"]["p50"]
    options = QUICK_SEARCH | {"profile": profile, "evaluations": 1}
    run = edgenas.search(data=color_dataset, out=tmp_path / "run", **options)
    assert run.winner.latency.gpu.compute_ms > 0


@pytest.mark.cuda
def test_driver_bindings_copy_capture_and_time_a_kernel():
    gpu, values = cuda.open_gpu(), torch.zeros(1024, device="cuda").add_(1)
    torch.cuda.synchronize()
    gpu.set_current_context()
    assert gpu.name.startswith(torch.cuda.get_device_name())
    with ExitStack() as cleanup:
        stream = gpu.create_handle(
            cleanup, "cuStreamCreate", "cuStreamDestroy_v2", cuda.CU_STREAM_NON_BLOCKING
        )
        events = [
            gpu.create_handle(cleanup, "cuEventCreate", "cuEventDestroy_v2", 0) for _ in range(2)
        ]
        buffer = cuda.Buffer(gpu, cleanup, values.nbytes)
        host = buffer.get_host_view(values.shape, "float32")

        def enqueue_increment():
            with torch.cuda.stream(torch.cuda.ExternalStream(stream)):
                values.add_(1)
            return True

        def synchronize_during_capture():
            with pytest.raises(EngineError, match="CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED"):
                gpu.call("cuStreamSynchronize", stream)
            return False

        assert gpu.capture_graph(cleanup, stream, synchronize_during_capture) is None
        graph = gpu.capture_graph(cleanup, stream, enqueue_increment)
        host[:] = np.arange(len(host))
        device_address, host_address = values.data_ptr(), buffer.host_address
        gpu.call("cuMemcpyHtoDAsync_v2", device_address, host_address, host.nbytes, stream)
        for event in events:
            gpu.call("cuGraphLaunch", graph, stream)
            gpu.call("cuEventRecord", event, stream)
        gpu.call("cuMemcpyDtoHAsync_v2", host_address, device_address, host.nbytes, stream)
        gpu.call("cuStreamSynchronize", stream)
        assert np.array_equal(host, np.arange(len(host)) + 2)
        assert 0 < gpu.get_result("cuEventElapsedTime", *events) < 1000


@pytest.mark.jetson
def test_doctor_finds_no_problem_and_telemetry_is_plausible():
    diagnosis, board = diagnose_machine(), Jetson(Path("/"))
    print(*diagnosis.findings.items(), sep="\n")
    assert not diagnosis.problems and board.get_mode_name()
    telemetry = board.read()
    assert 50 < telemetry.clock_mhz < 3000
    assert 0 < telemetry.celsius < 120
    assert 1 < telemetry.watts < 200


@pytest.mark.jetson
@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
@pytest.mark.parametrize("space", ["edge", "darts"])
def test_export_builds_a_correct_engine_for_every_block(color_dataset, tmp_path, space, precision):
    edge_blocks = [block for block in BLOCKS if block not in ("darts", "timm")]
    stages = [{"width": 32, "depth": 2, "block": block} for block in edge_blocks]
    every_block = {"input_size": [16, 16], "stem": {"width": 32}, "stages": stages}
    genotype_path = tmp_path / "genotype.json"
    genotype_path.write_text(json.dumps(EVERY_OP if space == "darts" else every_block))
    run = edgenas.train(genotype_path, data=color_dataset, epochs=10, out=tmp_path / "run")
    bundle = edgenas.export(run, trt=True, precision=precision, softmax=True, max_batch=4)
    assert bundle.report["test_accuracy"] > 0.9 and bundle.report["gpu"]["cuda_graph"]
    assert {result["label"] for result in edgenas.predict(bundle, color_dataset / "red")} == {"red"}


@pytest.mark.jetson
def test_exported_gpu_time_matches_trtexec(color_dataset, tmp_path):
    options = QUICK_SEARCH | {"profile": "auto", "latency_budget": 2}
    run = edgenas.search(data=color_dataset, out=tmp_path / "run", **options)
    bundle = edgenas.export(run, trt=True)
    trtexec = shutil.which("trtexec") or "/usr/src/tensorrt/bin/trtexec"
    # From 11.1, trtexec disables copies and enables the CUDA graph by default.
    is_version_11 = bundle.report["runtime_version"].startswith("11")
    flags = ["--includeDataTransfers"] if is_version_11 else ["--useCudaGraph"]
    command = [trtexec, f"--loadEngine={bundle.path / 'model.engine'}", *flags]
    output = subprocess.check_output(command, text=True)
    trtexec_ms = float(re.search(r"GPU Compute Time: .*median = ([\d.e-]+) ms", output)[1])
    edgenas_ms, power_mode = bundle.report["gpu"]["compute_ms"], bundle.report["power_mode"]
    print(f"GPU time in {power_mode}: edgenas {edgenas_ms} ms, trtexec {trtexec_ms} ms")
    if "pinned" not in power_mode:
        pytest.skip("trtexec queues ahead, which raises the clocks: run `sudo jetson_clocks` first")
    assert edgenas_ms == pytest.approx(trtexec_ms, rel=0.1, abs=0.01)
