import re

import numpy as np
import pytest
import torch
from torch import nn

from edgenas.onnx_graph.conversion import convert_to_onnx
from edgenas.onnx_graph.converters import ConversionError
from tests.support.onnx_graphs import FunctionModule, assert_matches_torch, convert_operation

SUPPORTED_OPERATIONS = {
    "scalar_right": lambda x: (x + 1, x - 0.5, x * 3, x / 4),
    "scalar_left": lambda x: (1 + x, 1 - x, 2.5 * x, 1 / (x * x + 1)),
    "tensor_arithmetic": lambda x: (x + x, x - x.tanh(), x * x, x / (x.sigmoid() + 1), -x),
    "arithmetic_functions": lambda x: (torch.add(x, x, alpha=1), torch.sub(input=x, other=2)),
    "arithmetic_methods": lambda x: x.mul(other=x).add(2).div(3),
    "parameter": FunctionModule(
        lambda x, weight: x * weight + weight, weight=nn.Parameter(torch.arange(5.0))
    ),
    "tensor_literal": lambda x: x * torch.arange(5),
    "matmul": lambda x: (x @ x.transpose(2, 3), torch.matmul(x.transpose(-1, -2), other=x)),
    "mean": lambda x: (x.mean(1), x.mean((2, 3), keepdim=True), torch.mean(x, dim=[-1])),
    "cat": lambda x: (torch.cat([x, x.relu()], dim=1), torch.cat((x, x)), torch.cat([x, x], -1)),
    "cat_keywords": lambda x: torch.cat(tensors=[x, x], dim=2),
    "split_sizes": lambda x: x.split([1, 3], dim=1)[-1],
    "split_size": lambda x: tuple(torch.split(x, 2, 3)[index] for index in range(3)),
    "split_cat": lambda x: torch.cat([x.split(2, 1)[index] for index in (1, 0)], 2),
    "flatten": lambda x: (x.flatten(1), torch.flatten(x, start_dim=2), x.flatten()),
    "flatten_end_dim": lambda x: (x.flatten(1, end_dim=2), x.flatten(-3, -2), x.flatten(0, 1)),
    "flatten_module": nn.Flatten(1, 2),
    "permute": lambda x: (x.permute(0, 2, 3, 1), torch.permute(x, (0, -1, 1, 2))),
    "permute_keyword": lambda x: x.permute(dims=[1, 0, 2, 3]).contiguous().view(4, -1),
    "reshape": lambda x: (x.reshape(-1, 2, 60), torch.reshape(x, shape=(8, 30)), x.reshape(-1)),
    "view": lambda x: (x.view(2, -1), x.view((-1, 5)), x.view(size=[240])),
    "transpose": lambda x: (x.transpose(1, 2), x.flatten(2).transpose(dim0=1, dim1=2)),
    "shape": lambda x: (x.reshape(-1, x.shape[1] * x.size(2)), x.view(-1, x.size()[-1])),
    "shape_slice": lambda x: nn.functional.interpolate(x.mean(3, keepdim=True), x.shape[2:]),
    "unsqueeze": lambda x: (x.unsqueeze(1), torch.unsqueeze(x, dim=-1)),
}
UNSUPPORTED_OPERATIONS = {
    "node 'add' (add) to ONNX: alpha=3": lambda x: torch.add(x, x, alpha=3),
    "node 'sub' (sub) to ONNX: alpha=2": lambda x: x.sub(1, alpha=2),
    "rounding_mode='floor'": lambda x: torch.div(x, 2, rounding_mode="floor"),
    "dtype=torch.float64": lambda x: x.mean(1, dtype=torch.float64),
    "the argument dim is missing": lambda x: x.mean(),
    "dim=None": lambda x: x.mean(dim=None, keepdim=True),
    "axis=1": lambda x: torch.cat([x, x], axis=1),
    "index=0": lambda x: x[0],
    "shape=[torch.int32]": lambda x: x.view(torch.int32),
    "node 'size' (size) to ONNX: it reads the batch size": lambda x: x.view(x.size(0), -1),
    "(getitem) to ONNX: it reads the batch size": lambda x: x.view(x.shape[0], -1),
    "name='mT'": lambda x: x.mT,
    "node 'add_' (add_) to ONNX: no converter": lambda x: x.add_(1),
}


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("name", SUPPORTED_OPERATIONS)
def test_operation_matches_torch(name, precision):
    assert_matches_torch(SUPPORTED_OPERATIONS[name], precision)


@pytest.mark.parametrize("message", UNSUPPORTED_OPERATIONS)
def test_unsupported_call_error_names_the_cause(message):
    with pytest.raises(ConversionError, match=re.escape(message)):
        convert_operation(UNSUPPORTED_OPERATIONS[message])


def test_tiny_scalar_is_not_flushed_to_zero():
    assert_matches_torch(lambda x: x * 1e-20 / 1e-20)


@pytest.mark.parametrize("function", [lambda x: x * 0.5, lambda x: x / x])
def test_arithmetic_rejects_integer_promotion(function):
    with pytest.raises(ConversionError, match="not float32"):
        convert_to_onnx(FunctionModule(function), {"x": np.empty(3, np.int32)}, ["y"])
