"""`edgenas.measure` on arbitrary ONNX files, and the lifetime of its TensorRT child process."""

import signal
import subprocess
import sys

import onnx
import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import edgenas
from tests.support.bundles import parse_graph

KILLED_MEASUREMENT = """
import os, pathlib, signal, sys, threading, time
import edgenas

def kill_once_building():
    while not pathlib.Path("builds.jsonl").exists():
        time.sleep(0.05)
    os.kill(os.getpid(), signal.SIGKILL)

threading.Thread(target=kill_once_building, daemon=True).start()
edgenas.measure(sys.argv[1], profile="tensorrt.toml")
"""


class ThirdPartyModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.convs = nn.Sequential(
            nn.Conv2d(3, 6, 3, 2, groups=3), nn.GELU(), nn.ConvTranspose2d(6, 4, 2, 2, groups=2)
        )
        self.linear = nn.Linear(4, 5)

    def forward(self, images):
        return self.linear(self.convs(images).permute(0, 2, 3, 1))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_measure_counts_macs_and_params_of_a_third_party_onnx_file(tmp_path):
    model, images, path = ThirdPartyModel().eval(), torch.rand(1, 3, 11, 15), tmp_path / "a.onnx"
    axes = {"x": {0: "n", 2: "h", 3: "w"}}
    torch.onnx.export(model, (images,), path, dynamo=False, input_names=["x"], dynamic_axes=axes)
    with FlopCounterMode(display=False) as counter:
        model(images)
    report = edgenas.measure(path, profile="cpu", image_size="11x15")
    assert report["macs"] == counter.get_total_flops() // 2
    assert report["params"] == sum(parameter.numel() for parameter in model.parameters())
    assert 0 < report["latency_ms"]["p50"] <= report["latency_ms"]["p99"]
    with pytest.raises(edgenas.EdgenasError, match="--image-size"):
        edgenas.measure(path, profile="cpu")


@pytest.mark.slow
def test_measure_reports_no_macs_for_an_unsupported_operator(tmp_path, capsys):
    model = parse_graph("""
        g (float[1, 4] x) => (float[1, 1] y) { y = Einsum <equation = "ij,kj->ik"> (x, x) }""")
    onnx.save(model, tmp_path / "model.onnx")
    assert edgenas.measure(tmp_path / "model.onnx", profile="cpu")["macs"] is None
    assert "Einsum" in capsys.readouterr().err


@pytest.mark.slow
def test_tensorrt_child_exits_when_its_parent_is_killed(tensorrt, finished_run):
    tensorrt.inject_faults("hang")
    profile = 'extends = "cpu"\n[latency]\nruntime = "tensorrt"'
    (tensorrt.directory / "tensorrt.toml").write_text(profile)
    command = [sys.executable, "-c", KILLED_MEASUREMENT, finished_run.path / "genotype.json"]
    # The child inherits the captured pipes, so `run` returns only once the child has exited too.
    process = subprocess.run(command, cwd=tensorrt.directory, capture_output=True, timeout=120)
    assert process.returncode == -signal.SIGKILL
