"""Helpers that compare converted ONNX graphs with PyTorch."""

import numpy as np
import onnx
import torch
from torch import nn

from edgenas.onnx_graph.conversion import convert_image_model, convert_to_onnx
from edgenas.onnx_graph.precision import convert_precision
from edgenas.runner.onnxruntime_backend import open_session
from edgenas.runner.self_check import create_check_images

INPUT_SHAPE = (2, 4, 6, 5)


class FunctionModule(nn.Module):
    """Computes `function(x, *submodules)`, with the submodules registered under their keywords."""

    def __init__(self, function, **submodules):
        super().__init__()
        self.function, self.submodule_names = function, list(submodules)
        for name, submodule in submodules.items():
            setattr(self, name, submodule)

    def forward(self, x):
        return self.function(x, *(getattr(self, name) for name in self.submodule_names))


def wrap_operation(operation):
    """Return a model that calls `operation`, a module or a function of one tensor."""
    if isinstance(operation, FunctionModule):
        return operation
    if isinstance(operation, nn.Module):
        return FunctionModule(lambda x, layer: layer(x), layer=operation)
    return FunctionModule(operation)


def convert_operation(operation, shape=INPUT_SHAPE, outputs=("y",)):
    return convert_to_onnx(wrap_operation(operation), {"x": np.empty(shape, np.float32)}, outputs)


def convert_with_check_images(network):
    """Return the FP32 graph of an image model, and calibration images of its input size."""
    return convert_image_model(network, network.input_size), create_check_images(network.input_size)


def run_onnx(model, feed):
    return open_session(model.SerializeToString(), 1).run(None, feed)


def assert_matches_torch(operation, precision="fp32", shape=INPUT_SHAPE):
    """Check the outputs in ONNX Runtime, and their inferred shapes, against PyTorch."""
    x = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        result = wrap_operation(operation).eval()(x.clone())
    expected_outputs = result if isinstance(result, tuple) else (result,)
    names = [f"y{index}" for index in range(len(expected_outputs))]
    model = convert_precision(convert_operation(operation, shape, names), precision)
    onnx.checker.check_model(model, full_check=True)
    tolerance = 5e-3 if precision == "fp16" else 1e-5
    outputs = run_onnx(model, {"x": x.numpy()})
    for value, actual, expected in zip(model.graph.output, outputs, expected_outputs, strict=True):
        inferred_shape = tuple(dim.dim_value for dim in value.type.tensor_type.shape.dim)
        assert inferred_shape == actual.shape == expected.shape
        np.testing.assert_allclose(actual, expected.detach(), atol=tolerance * abs(actual).max())
    return model
