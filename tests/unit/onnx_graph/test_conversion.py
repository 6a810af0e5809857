import pytest
import torch
from onnx import numpy_helper
from torch import nn
from torch.nn import functional

from edgenas.onnx_graph.converters import ConversionError
from tests.support.onnx_graphs import FunctionModule, assert_matches_torch, convert_operation


class SlicedConv(nn.Conv2d):
    def forward(self, x):
        return functional.conv2d(x, self.weight[:2] * 2, self.bias[:2], self.stride, self.padding)


class FakeQuantizedConv(nn.Conv2d):
    def forward(self, x):
        return super().forward(torch.fake_quantize_per_tensor_affine(x, 0.1, 0, -128, 127))


class BranchingPool(nn.AvgPool2d):
    def forward(self, x):
        return super().forward(x) if x.is_cpu else x


class RenamedConv(nn.Conv2d):
    pass


class DoubledBatchNorm(nn.BatchNorm2d):
    def forward(self, x):
        return 2 * x


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize(
    "layer",
    [
        SlicedConv(4, 8, 3, padding=1),
        nn.Sequential(RenamedConv(4, 8, 3, 2, groups=2), nn.BatchNorm2d(8)),
        nn.Sequential(nn.Conv2d(4, 4, 1), DoubledBatchNorm(4)),
    ],
)
def test_unregistered_subclass_is_converted_from_its_own_forward(layer, precision):
    assert_matches_torch(layer, precision)


def test_functional_conv_is_named_after_its_module():
    (node,) = convert_operation(SlicedConv(4, 8, 1)).graph.node
    assert node.name == "layer.conv2d"


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (FakeQuantizedConv(4, 4, 1), "fake_quantize_per_tensor_affine"),
        (BranchingPool(2), "module 'layer' cannot be traced"),
        (nn.utils.parametrizations.weight_norm(nn.Conv2d(4, 4, 1)), "ParametrizedConv2d"),
    ],
)
def test_unconvertible_subclass_is_rejected(layer, message):
    with pytest.raises(ConversionError, match=message):
        convert_operation(layer)


def test_hook_is_traced_on_a_container_and_rejected_on_the_root():
    container, root = nn.Sequential(nn.ReLU()), FunctionModule(torch.relu)
    for module in (container, root):
        module.register_forward_hook(lambda module, inputs, output: output + 1)
    assert_matches_torch(container)
    with pytest.raises(ConversionError, match="forward hook"):
        convert_operation(root)


@pytest.mark.parametrize(
    "operation",
    [
        lambda x: x.relu_() + x,
        lambda x: functional.relu(x, inplace=True) + x,
        lambda x: x.flatten(1).relu_().view(2, 4, 6, 5) + x,
        FunctionModule(lambda x, relu: relu(x) + x, relu=nn.ReLU(inplace=True)),
    ],
)
def test_reading_a_tensor_after_an_inplace_write_is_rejected(operation):
    with pytest.raises(ConversionError, match="inplace=True overwrites 'x'"):
        convert_operation(operation)


def test_shared_module_gets_unique_node_names():
    shared = FunctionModule(lambda x, conv: conv(conv(x)), conv=nn.Conv2d(4, 4, 1))
    assert [node.name for node in assert_matches_torch(shared).graph.node] == ["conv", "conv.call2"]


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_outputs_may_repeat_or_be_inputs(precision):
    assert_matches_torch(lambda x: (x, (y := x.tanh()), y), precision)


def test_output_count_mismatch_is_rejected():
    with pytest.raises(ValueError, match=r"outputs has 1 names .* has 2 outputs"):
        convert_operation(lambda x: (x + 1, x + 2))


def test_conversion_uses_inference_mode_and_restores_training_mode():
    model = FunctionModule(
        lambda x, _: x.relu() if model.training else x.tanh(), frozen=nn.BatchNorm2d(4).eval()
    )
    assert [node.op_type for node in convert_operation(model).graph.node] == ["Tanh"]
    assert model.training and not model.frozen.training


def test_negligible_weights_are_stored_as_zero():
    conv = nn.Conv2d(4, 1, 1, bias=False)
    conv.weight.data = torch.tensor([1e-20, -1e-16, 1e-10, 1]).view(1, 4, 1, 1)
    (weight,) = convert_operation(conv).graph.initializer
    assert (numpy_helper.to_array(weight).flatten() != 0).tolist() == [False, False, True, True]
