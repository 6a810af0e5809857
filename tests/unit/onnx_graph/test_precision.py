import numpy as np
import onnx
import pytest
import torch
from torch import nn

from edgenas.measurement.cache import compute_graph_key
from edgenas.onnx_graph.analysis import count_macs_by_node, count_stored_weights
from edgenas.onnx_graph.precision import convert_precision, detect_precision
from edgenas.onnx_graph.quantization.calibration import quantize_int8
from edgenas.onnx_graph.quantization.equalization import equalize_channels
from edgenas.runner.images import to_model_input
from tests.support.networks import BLOCKS, build_test_network, randomize_batch_norm
from tests.support.onnx_graphs import assert_matches_torch, convert_with_check_images, run_onnx


@pytest.mark.parametrize("block", BLOCKS)
@pytest.mark.parametrize(("precision", "tolerance"), [("fp16", 0.005), ("int8", 0.05)])
def test_reduced_precision_matches_torch_and_preserves_counts(block, precision, tolerance):
    network = randomize_batch_norm(build_test_network(block))
    fp32, images = convert_with_check_images(network)
    timing_model, is_int8 = convert_precision(fp32, precision), precision == "int8"
    model = quantize_int8(fp32, images, 1) if is_int8 else timing_model
    onnx.checker.check_model(model, full_check=True)
    assert (detect_precision(fp32), detect_precision(model)) == ("fp32", precision)
    assert count_macs_by_node(model) == count_macs_by_node(fp32)
    expected_weight_count = count_stored_weights(equalize_channels(fp32) if is_int8 else fp32)
    assert count_stored_weights(model) == expected_weight_count
    assert compute_graph_key(model) == compute_graph_key(timing_model) != compute_graph_key(fp32)
    feed = {"input": to_model_input(images[-1:])}
    (logits,) = run_onnx(model, feed)
    with torch.no_grad():
        expected = network(torch.from_numpy(feed["input"])).numpy()
    assert logits.dtype == np.float32 and not np.array_equal(logits, expected)
    np.testing.assert_allclose(logits, expected, atol=tolerance * np.abs(expected).max())


def test_fp16_keeps_resize_scales_in_float32():
    layers = nn.Sequential(nn.Conv2d(4, 4, 1, bias=False), nn.Upsample(scale_factor=2))
    weight, scales = assert_matches_torch(layers, "fp16").graph.initializer
    assert weight.data_type == onnx.TensorProto.FLOAT16
    assert scales.data_type == onnx.TensorProto.FLOAT
