import numpy as np
import pytest
from torch import nn

from edgenas.onnx_graph.quantization.equalization import equalize_channels, find_equalizable_tensors
from edgenas.runner.images import to_model_input
from tests.support.networks import BLOCKS, build_test_network, randomize_batch_norm
from tests.support.onnx_graphs import (
    FunctionModule,
    convert_operation,
    convert_with_check_images,
    run_onnx,
)


@pytest.mark.parametrize("block", BLOCKS)
def test_equalize_channels_preserves_outputs_for_any_factors(block):
    model, images = convert_with_check_images(randomize_batch_norm(build_test_network(block)))
    rng = np.random.default_rng(0)
    shapes = {value.name: value.type.tensor_type.shape.dim for value in model.graph.value_info}
    channel_maxima = {
        name: rng.random(shapes[name][1].dim_value, np.float32) ** 4
        for name in find_equalizable_tensors(model.graph)
    }
    equalized = equalize_channels(model, channel_maxima)
    assert channel_maxima and equalized != model
    feed = {"input": to_model_input(images[-1:])}
    expected = run_onnx(model, feed)
    np.testing.assert_allclose(
        run_onnx(equalized, feed), expected, atol=1e-4 * np.abs(expected).max()
    )


@pytest.mark.parametrize("has_relu", [False, True])
def test_find_equalizable_tensors_excludes_graph_outputs(has_relu):
    def return_both_maps(x, first, second):
        x = first(x)
        return x, second(x.relu() if has_relu else x)

    module = FunctionModule(return_both_maps, first=nn.Conv2d(4, 4, 1), second=nn.Conv2d(4, 4, 1))
    assert not find_equalizable_tensors(convert_operation(module, outputs=("y0", "y1")).graph)
