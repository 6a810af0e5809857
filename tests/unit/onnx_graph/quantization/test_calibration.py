import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from onnx.reference import ReferenceEvaluator

from edgenas.onnx_graph.conversion import convert_image_model
from edgenas.onnx_graph.quantization.calibration import (
    MagnitudeHistogram,
    compute_activations,
    quantize_int8,
)
from edgenas.onnx_graph.quantization.equalization import find_equalizable_tensors
from edgenas.runner.images import to_model_input
from edgenas.runner.self_check import create_check_images
from tests.support.networks import build_test_network, randomize_batch_norm
from tests.support.onnx_graphs import convert_with_check_images, run_onnx


def test_quantize_int8_preserves_channel_means():
    conv = torch.nn.Conv2d(3, 4, 1)
    with torch.no_grad():  # the small weights round to 0
        conv.weight[:] = torch.tensor([1, 0.003, 0.003]).view(3, 1, 1)
    fp32 = convert_image_model(torch.nn.Sequential(conv), (16, 16))
    images = create_check_images((16, 16))
    feeds = [{"input": to_model_input(image[None])} for image in images]
    fp32_mean, int8_mean = (
        np.mean([run_onnx(model, feed) for feed in feeds])
        for model in (fp32, quantize_int8(fp32, images, 1))
    )
    assert int8_mean == pytest.approx(fp32_mean, abs=1e-4)


def test_quantize_int8_keeps_resolution_beside_an_outlier_channel():
    network = randomize_batch_norm(build_test_network("timm"))
    (_, norm, _), (depthwise, *_) = network.features.blocks[1].body[:2]
    with torch.no_grad():
        norm.bias[0], depthwise.weight[0] = 300, 0
    fp32, images = convert_with_check_images(network)
    name = next(name for name in find_equalizable_tensors(fp32.graph) if "stage1" in name)
    model = quantize_int8(fp32, images, 1)
    ((_, values),) = compute_activations(model, [f"{name}.dq"], images[-1:], 1)
    assert np.median([len(np.unique(channel)) for channel in values[0]]) > 3


def test_int8_in_onnx_runtime_matches_the_reference_evaluator():
    fp32, images = convert_with_check_images(randomize_batch_norm(build_test_network("depthwise")))
    model = quantize_int8(fp32, images, 1)
    feed = {"input": to_model_input(images[-1:])}
    (actual,) = run_onnx(model, feed)
    model.opset_import[0].version = 19  # the evaluator has no DequantizeLinear for earlier opsets
    (expected,) = ReferenceEvaluator(model).run(None, feed)
    np.testing.assert_allclose(actual, expected, atol=0.02 * np.abs(expected).max())


@given(st.integers(0, 99), st.floats(0.5, 2))
def test_select_range_nearly_minimizes_the_quantization_error(seed, tail_scale):
    rng, histogram = np.random.default_rng(seed), MagnitudeHistogram()
    chunks = [rng.normal(0, std, 2000) ** 3 * tail_scale for std in (0, 0.1, 1, 0.5)]
    for chunk in chunks:
        histogram.add_values(chunk)
    values = np.concatenate(chunks)

    def compute_error(value_range):
        quantized = np.clip(np.round(values * 127 / value_range), -127, 127) * value_range / 127
        return np.mean((quantized - values) ** 2)

    min_error = min(map(compute_error, np.linspace(0.3, 1, 30) * np.abs(values).max()))
    assert compute_error(histogram.select_range()) < 1.2 * min_error
