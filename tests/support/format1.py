"""Helpers for the format-1 fixtures: runs and bundles that commit 1a22a3e wrote.

tools/make_format1_fixtures.py imports this module while it runs that commit, so it may use only
the documented API and file formats of edgenas.
"""

import contextlib
import hashlib
import importlib.metadata
import json
import math
import platform
import re
import tarfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import onnx
import onnxruntime
import threadpoolctl
import torch

import edgenas

ARCHIVE_PATH = Path(__file__).parents[1] / "fixtures" / "format1" / "format1.tar.xz"

# These depend on where a command was interrupted, on the clock or on the free memory.
_NONDETERMINISTIC_KINDS = ("resume", "stopped", "plan", "checkpoint", "export")
_NONDETERMINISTIC_FIELDS = ("elapsed_s", "cost_s", "seconds_per_image", "memory", "request")

_LAYER_NS, _MAC_NS, _WEIGHT_NS = 2000, 0.05, 2


def extract_archive(output_directory: Path) -> Path:
    """Extract the fixtures into `output_directory` and return it."""
    with tarfile.open(ARCHIVE_PATH) as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)
        archive.extractall(output_directory)
    return output_directory


def read_json(path: Path) -> Any:
    return json.loads(path.read_text("utf-8"))


def read_events(run_directory: Path) -> list[dict[str, Any]]:
    lines = (run_directory / "events.jsonl").read_text("utf-8").splitlines()
    return [json.loads(line) for line in lines]


def get_deterministic_events(events: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Return the events and fields that the seed, the counts and the latencies determine."""
    return [
        {name: value for name, value in event.items() if name not in _NONDETERMINISTIC_FIELDS}
        for event in events
        if event["event"] not in _NONDETERMINISTIC_KINDS
    ]


def hash_weights(run: Any) -> dict[str, str]:
    """Return the SHA-256 of each candidate's current weights file, by candidate ID."""
    return {
        str(candidate.id): hashlib.sha256(
            (run.path / "weights" / candidate.weights).read_bytes()
        ).hexdigest()
        for candidate in run.candidates
    }


def summarize_run(run: Any) -> dict[str, Any]:
    """Return the candidates and the front of an opened run as JSON values."""
    return {
        "candidates": [
            {
                "id": candidate.id,
                "summary": candidate.summary,
                "latency_ms": candidate.latency and candidate.latency.p50,
                "error": candidate.score.error,
                "loss": candidate.score.loss,
                "epochs": candidate.score.epochs,
            }
            for candidate in run.candidates
        ],
        "front": [candidate.id for candidate in run.front],
    }


def index_by_file_name(predictions: Any) -> dict[str, dict[str, Any]]:
    """Return each prediction without its `path`, keyed by the image's file name."""
    return {
        Path(prediction["path"]).name: {
            name: value for name, value in prediction.items() if name != "path"
        }
        for prediction in predictions
    }


def compute_feature_means(run_directory: Path) -> list[float]:
    """Return the per-channel mean of the winner's last feature map on a fixed input."""
    backbone = edgenas.feature_extractor(run_directory)
    height, width = backbone.input_size
    images = torch.arange(3 * height * width).reshape(1, 3, height, width) * 37 % 101 / 100
    with torch.no_grad():
        return backbone(images).mean(dim=(0, 2, 3)).tolist()


def get_numeric_environment() -> dict[str, str]:
    """Return what must be equal on two machines for their trainings to be bit-identical."""
    cpu_info = Path("/proc/cpuinfo")
    first_cpu = cpu_info.read_text().split("\n\n")[0] if cpu_info.exists() else ""
    cpu_lines = re.findall(r"^(?:cpu family|model|cache size|flags)\s*:.*$", first_cpu, re.M)
    return {
        "cpu": hashlib.sha256("\n".join(cpu_lines).encode()).hexdigest()[:16],
        "machine": platform.machine(),
        "libc": " ".join(platform.libc_ver()),
        "python": platform.python_version(),
        **{name: importlib.metadata.version(name) for name in ("torch", "numpy", "scipy")},
    }


@contextlib.contextmanager
def limit_to_one_thread() -> Iterator[None]:
    """Run torch and BLAS on one thread, because the thread count changes summation order."""
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with threadpoolctl.threadpool_limits(1):
            yield
    finally:
        torch.set_num_threads(thread_count)


def estimate_call_ns(serialized_model: bytes) -> int:
    """Return a simulated latency that depends only on the model's convolutions."""
    graph = onnx.shape_inference.infer_shapes(onnx.load_from_string(serialized_model)).graph
    weight_counts = {tensor.name: math.prod(tensor.dims) for tensor in graph.initializer}
    position_counts = {
        value.name: math.prod(dim.dim_value for dim in value.type.tensor_type.shape.dim[2:])
        for value in (*graph.value_info, *graph.output)
    }
    call_ns = _LAYER_NS
    for node in graph.node:
        if node.op_type == "Conv":
            weight_ns = _WEIGHT_NS + _MAC_NS * position_counts[node.output[0]]
            # An INT8 convolution's weights are a node's output, and count as zero.
            call_ns += _LAYER_NS + weight_ns * weight_counts.get(node.input[1], 0)
    return round(call_ns)


@contextlib.contextmanager
def simulate_latency() -> Iterator[None]:
    """Make every ONNX Runtime call last `estimate_call_ns` on `time.perf_counter_ns`.

    A session runs only its first call and then repeats those outputs, so use this around
    searches and trainings, and never around an export or a prediction.
    """
    now_ns = 0

    class SimulatedSession(onnxruntime.InferenceSession):
        def __init__(self, model: bytes, *args: Any, **kwargs: Any) -> None:
            super().__init__(model, *args, **kwargs)
            self.call_ns, self.first_outputs = estimate_call_ns(model), None

        def run(self, *args: Any, **kwargs: Any) -> Any:
            nonlocal now_ns
            now_ns += self.call_ns
            if self.first_outputs is None:
                self.first_outputs = super().run(*args, **kwargs)
            return self.first_outputs

    with (
        mock.patch("onnxruntime.InferenceSession", SimulatedSession),
        mock.patch("time.perf_counter_ns", lambda: now_ns),
    ):
        yield
