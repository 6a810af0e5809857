import pytest
import torch
from torch import nn
from torch.nn import functional

from edgenas.onnx_graph.converters import ConversionError, register_converter
from edgenas.onnx_graph.layer_converters import convert_conv
from tests.support.onnx_graphs import assert_matches_torch, convert_operation


def test_register_converter_supports_a_new_module_type():
    class LeakyActivation(nn.LeakyReLU):
        pass

    @register_converter(LeakyActivation)
    def convert_leaky_relu(node, x, negative_slope):
        return node.emit("LeakyRelu", x, alpha=negative_slope)

    model = assert_matches_torch(LeakyActivation(0.3, inplace=True))
    assert [(node.name, node.op_type) for node in model.graph.node] == [("layer", "LeakyRelu")]


def test_register_converter_rejects_a_second_converter():
    with pytest.raises(ValueError, match="already has an ONNX converter"):
        register_converter(nn.ReLU)(lambda node, x: x)


def test_converter_rejects_arguments_that_its_signature_omits():
    @register_converter(torch.amax)
    def convert_amax(node, x, dim):
        return node.emit("ReduceMax", x, axes=dim, keepdims=0)

    assert_matches_torch(lambda x: torch.amax(x, [1], keepdim=False))
    for function in (lambda x: torch.amax(x, [1], True), lambda x: torch.amax(x, 1, keepdim=True)):
        with pytest.raises(ConversionError, match=r"'amax' .* keepdim=True .* keepdim=False"):
            convert_operation(function)


def test_converter_rejects_an_unconsumed_attribute_without_a_default():
    class Scale(nn.Module):
        def __init__(self, factor):
            super().__init__()
            self.factor = factor

        def forward(self, x):
            return x * self.factor

    register_converter(Scale)(lambda node, x: x)
    with pytest.raises(ConversionError, match="factor=2 is not supported"):
        convert_operation(Scale(2))


def test_converter_compares_attributes_with_the_base_class_defaults():
    class ReflectingConv(nn.Conv2d):
        def __init__(self, padding_mode="reflect"):
            super().__init__(4, 4, 3, padding=1, padding_mode=padding_mode)

    ignored = ("in_channels", "out_channels", "kernel_size", "transposed", "output_padding")
    register_converter(ReflectingConv, ignore=ignored)(convert_conv)
    with pytest.raises(ConversionError, match="padding_mode='reflect'"):
        convert_operation(ReflectingConv())


def test_functions_are_matched_by_identity_not_by_name():
    def sigmoid(x):
        return x

    def call_namesake(x):
        return x.tracer.create_proxy("call_function", sigmoid, (x,), {})

    with pytest.raises(ConversionError, match="no converter"):
        convert_operation(call_namesake)


@pytest.mark.parametrize("operation", [nn.GELU(), functional.gelu])
def test_unregistered_operation_is_rejected(operation):
    with pytest.raises(ConversionError, match=r"(?i)\(gelu\) to ONNX: no converter"):
        convert_operation(operation)


@pytest.mark.parametrize(
    ("install_override", "message"),
    [
        (lambda layer: layer.register_forward_hook(lambda *_: None), "forward hook"),
        (lambda layer: layer.register_forward_pre_hook(lambda *_: None), "forward pre-hook"),
        (lambda layer: setattr(layer, "forward", torch.tanh), "attribute forward="),
    ],
)
def test_layer_with_overridden_call_is_rejected(install_override, message):
    layer = nn.Conv2d(4, 4, 1)
    install_override(layer)
    with pytest.raises(ConversionError, match=f"node 'layer' .*{message}"):
        convert_operation(layer)
