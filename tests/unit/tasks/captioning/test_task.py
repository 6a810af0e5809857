import math

import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from edgenas.onnx_graph.analysis import count_macs_by_node
from edgenas.onnx_graph.conversion import convert_to_onnx
from edgenas.onnx_graph.precision import convert_precision
from edgenas.runner.onnxruntime_backend import open_session
from edgenas.runner.tensorrt.bindings import Bindings
from edgenas.runner.tensorrt.builder import BuildOptions, build_engine
from edgenas.tasks.captioning.task import CaptioningTask
from tests.support.captioners import (
    CAPTIONING_SPEC,
    DECODER_SIZE,
    LARGE_MAP_ARCHITECTURE,
    encode_random_images,
)
from tests.support.networks import EVERY_LAYER, EVERY_OP

TASK = CaptioningTask(CAPTIONING_SPEC)


def convert_graphs(network, precision="fp32"):
    return [
        convert_precision(
            convert_to_onnx(graph.module, graph.inputs, graph.output_names), precision
        )
        for graph in TASK.list_export_graphs(network)
    ]


@pytest.mark.parametrize("architecture", [LARGE_MAP_ARCHITECTURE, EVERY_OP, EVERY_LAYER])
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-4), ("fp16", 0.1)])
def test_export_graphs_match_pytorch(architecture, precision, tolerance):
    network, encoder_outputs, images = encode_random_images(architecture, 1)
    features, keys, *_ = encoder_outputs
    assert max(network.encoder.grid) <= 14 and features.shape[1] == math.prod(network.encoder.grid)
    encoder, decoder = (
        open_session(graph.SerializeToString(), 1) for graph in convert_graphs(network, precision)
    )
    step_inputs = {
        "word": torch.tensor([0, 4, 2]).int(),
        "hidden": torch.rand(3, DECODER_SIZE) - 0.5,
        "cell": torch.rand(3, DECODER_SIZE),
        "features": features,
        "keys": keys,
    }
    with torch.no_grad():
        expected_outputs = [*encoder_outputs, *network.decoder(**step_inputs)]
    outputs = encoder.run(None, {"input": images.numpy()})
    outputs += decoder.run(None, {name: tensor.numpy() for name, tensor in step_inputs.items()})
    for actual, expected in zip(outputs, expected_outputs, strict=True):
        np.testing.assert_allclose(actual, expected, atol=tolerance)


def test_export_graphs_have_the_macs_and_parameters_that_pytorch_counts():
    network = encode_random_images()[0]
    graphs = TASK.list_export_graphs(network)
    for graph, model in zip(graphs, convert_graphs(network), strict=True):
        with FlopCounterMode(display=False) as counter:
            graph.module(*map(torch.from_numpy, graph.inputs.values()))
        assert 2 * sum(count_macs_by_node(model).values()) == counter.get_total_flops()
    assert sum(graph.parameter_count for graph in graphs) == network.count_params()


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_export_graphs_build_in_tensorrt_rtx(precision):
    bindings = Bindings(pytest.importorskip("tensorrt_rtx"))
    for graph in convert_graphs(encode_random_images()[0], precision):
        plan = build_engine(bindings, graph.SerializeToString(), BuildOptions(precision))
        assert len(plan) > 1000
    assert not bindings.errors


def test_list_warnings_reports_a_small_grid_and_truncated_captions():
    assert TASK.list_warnings(TASK.build_model(LARGE_MAP_ARCHITECTURE)) == []
    task = CaptioningTask(CAPTIONING_SPEC.model_copy(update={"max_words": 101}))
    stages = [{"width": 8, "downsample": "stride"}] * 2
    model = task.build_model(LARGE_MAP_ARCHITECTURE | {"input_size": [4, 4], "stages": stages})
    grid_warning, length_warning = task.list_warnings(model)
    assert "is 1x1" in grid_warning and "first 100 words" in length_warning
