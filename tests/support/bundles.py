"""Small ONNX models and bundles for the runner's tests, and a launcher for a bundle's run.py."""

import json
import subprocess
import sys

import numpy as np
import onnx

from edgenas.onnx_graph.conversion import convert_image_model
from edgenas.onnx_graph.interface import apply_interface
from edgenas.onnx_graph.precision import convert_precision
from edgenas.onnx_graph.quantization.calibration import quantize_int8
from edgenas.runner.bundle import InMemoryBundle, create_onnx_runner
from edgenas.runner.predictors import load_predictor
from edgenas.runner.self_check import CHECK_NAME, create_check_images
from tests.support.networks import build_test_network, randomize_batch_norm

COLORS = ("red", "green", "blue")

_ISOLATED_LAUNCHER = """
import os, runpy, sys
sys.modules.update(torch=None, edgenas=None)
sys.argv.pop(0)
sys.path.insert(0, os.path.dirname(sys.argv[0]))
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def run_script(bundle, *arguments):
    """Run the bundle's run.py in a process that can import neither torch nor edgenas."""
    command = [sys.executable, "-c", _ISOLATED_LAUNCHER, bundle / "run.py", *arguments]
    return subprocess.run(command, capture_output=True, text=True, cwd=bundle.parent)


def parse_graph(text):
    """Return the opset-17 model of a graph in ONNX's text syntax."""
    return onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 17]> {text}')


def convert_test_network(block="plain", precision="fp32", max_batch=1):
    """Return the ONNX model of `build_test_network(block)`, with a softmax if `max_batch` > 1."""
    network = randomize_batch_norm(build_test_network(block))
    model = convert_image_model(network, network.input_size)
    if precision == "int8":
        model = quantize_int8(model, create_check_images(network.input_size), 1)
    else:
        model = convert_precision(model, precision)
    return apply_interface(model, softmax=max_batch > 1, max_batch=max_batch)


def create_solid_frame(color, size=(6, 10)):
    frame = np.zeros((*size, 3), np.uint8)
    frame[..., COLORS.index(color)] = 255
    return frame


def write_classifier_bundle(directory, resize="stretch", **manifest_fields):
    """Write a bundle whose logits are the mean red, green and blue of an 8x8 input."""
    model = parse_graph("""g (float[1, 3, 8, 8] input) => (float[1, 3] logits) {
        logits = ReduceMean <axes = [2, 3], keepdims = 0> (input)
    }""")
    manifest = {"task": "classification", "output": "logits"} | manifest_fields
    return _write_bundle(directory, manifest, resize, {"model": model}, {"labels.txt": COLORS})


def write_captioner_bundle(directory, **manifest_fields):
    """Write a bundle that captions an 8x8 input with the name of its dominant color."""
    encoder = parse_graph("""
        g (float[1, 3, 8, 8] input) => (float[1, 3] hidden, float[1, 3] cell) {
            hidden = ReduceMean <axes = [2, 3], keepdims = 0> (input)
            cell = Identity (hidden)
        }""")
    # The first step scores the colors, and clears the state. After that, END is the likeliest.
    decoder = parse_graph("""
        g (int32[2] word, float[2, 3] hidden, float[2, 3] cell) => (
            float[2, 5] log_probabilities, float[2, 3] attention,
            float[2, 3] next_hidden, float[2, 3] next_cell
        ) <float[2, 2] reserved = {5, 0, 5, 0}, float gain = {10}> {
            color_logits = Mul (hidden, gain)
            logits = Concat <axis = 1> (reserved, color_logits)
            log_probabilities = LogSoftmax (logits)
            attention = Softmax (cell)
            next_hidden = Sub (hidden, hidden)
            next_cell = Identity (cell)
        }""")
    manifest = {"task": "captioning", "words": 5, "grid": [1, 3], "most_words": 4, "beam": 2}
    return _write_bundle(
        directory,
        manifest | manifest_fields,
        "stretch",
        {"encoder": encoder, "decoder": decoder},
        {"words.txt": ("<end>", "<unknown>", *COLORS)},
    )


def read_into_memory(directory):
    """Return the bundle in `directory` as an InMemoryBundle that runs in ONNX Runtime."""
    files = {path.name: path.read_bytes() for path in directory.iterdir() if path.is_file()}
    graphs = {
        path.stem: create_onnx_runner(files.pop(path.name), 1) for path in directory.glob("*.onnx")
    }
    return InMemoryBundle(files, graphs)


def _write_bundle(directory, task_fields, resize, models, text_files):
    manifest = {
        "format": 1,
        "precision": "fp32",
        "threads": 1,
        "max_batch": 1,
        "latency_budget_ms": None,
        "input": {"shape": [1, 3, 8, 8], "resize": resize},
    }
    directory.mkdir(exist_ok=True)
    (directory / "bundle.json").write_text(json.dumps(manifest | task_fields))
    for name, model in models.items():
        onnx.save(model, directory / f"{name}.onnx")
    for name, lines in text_files.items():
        (directory / name).write_text("\n".join(lines))
    outputs = load_predictor(directory).compute_check_outputs(create_check_images((8, 8)))
    check = {"outputs": outputs.tolist(), "tolerance": 1e-4}
    (directory / CHECK_NAME).write_text(json.dumps(check))
    return directory
