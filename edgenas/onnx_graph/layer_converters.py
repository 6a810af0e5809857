"""ONNX converters for layers, and for their `torch.nn.functional` forms."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.fusion import fuse_conv_bn_weights

from edgenas.onnx_graph.converters import NodeContext, register_converter
from edgenas.onnx_graph.graph_builder import Value
from edgenas.spaces.base import Normalize, OffsetConv2d, StridedPointwise
from edgenas.spaces.darts.ops import AveragePool
from edgenas.spaces.depthwise import Depthwise

IntOrPair = int | Sequence[int]

_CONV_SHAPE_ATTRIBUTES = ("in_channels", "out_channels", "kernel_size", "transposed")
_CONV_IGNORED_ATTRIBUTES = (*_CONV_SHAPE_ATTRIBUTES, "output_padding")
_HARD_SIGMOID_SLOPE = 1 / 6


# The two subclasses compute the same function as nn.Conv2d, with other kernels.
@register_converter(
    nn.Conv2d, Depthwise, StridedPointwise, functional.conv2d, ignore=_CONV_IGNORED_ATTRIBUTES
)
def convert_conv(
    node: NodeContext,
    x: Value,
    weight: Tensor,
    bias: Tensor | None,
    stride: IntOrPair,
    padding: IntOrPair | str,
    dilation: IntOrPair,
    groups: int,
) -> Value:
    """Emit a convolution, with a batch norm that follows it folded into its weights."""
    for name, tensor in (("weight", weight), ("bias", bias)):
        if isinstance(tensor, Value):
            node.reject_argument(name, tensor.name, f"The {name} must be a constant.")
    node.qualify_name()
    if padding == "same":
        sizes = zip(_expand_pair(dilation), weight.shape[2:], strict=True)
        totals = [spacing * (kernel_size - 1) for spacing, kernel_size in sizes]
        pads = [total // 2 for total in totals] + [total - total // 2 for total in totals]
    else:
        pads = _expand_pair(0 if isinstance(padding, str) else padding) * 2
    return _emit_conv(node, x, weight, bias, stride, pads, dilation, groups)


@register_converter(OffsetConv2d, ignore=(*_CONV_IGNORED_ATTRIBUTES, "padding", "dilation"))
def convert_offset_conv(node: NodeContext, x: Value, weight: Tensor, stride: IntOrPair) -> Value:
    """Emit a slice that drops the first row and column, then a convolution padded at the end."""
    starts, ends, axes = torch.tensor([[1, 1], [2**31 - 1] * 2, [2, 3]])
    shifted = node.emit("Slice", x, starts, ends, axes, suffix=".offset")
    return _emit_conv(node, shifted, weight, None, stride, [0, 0, 1, 1], dilation=1, groups=1)


@register_converter(nn.ConvTranspose2d, ignore=_CONV_SHAPE_ATTRIBUTES)
def convert_conv_transpose(
    node: NodeContext,
    x: Value,
    weight: Tensor,
    bias: Tensor | None,
    stride: IntOrPair,
    padding: IntOrPair,
    output_padding: IntOrPair,
    dilation: IntOrPair,
    groups: int,
) -> Value:
    return node.emit(
        "ConvTranspose",
        x,
        weight,
        bias,
        kernel_shape=list(weight.shape[2:]),
        strides=_expand_pair(stride),
        pads=_expand_pair(padding) * 2,
        output_padding=_expand_pair(output_padding),
        dilations=_expand_pair(dilation),
        group=groups,
    )


@register_converter(nn.BatchNorm2d, ignore=("num_features", "momentum", "affine"))
def convert_batch_norm(
    node: NodeContext,
    x: Value,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor,
    running_var: Tensor,
    eps: float,
) -> Value:
    weight = torch.ones_like(running_mean) if weight is None else weight
    bias = torch.zeros_like(running_mean) if bias is None else bias
    return node.emit("BatchNormalization", x, weight, bias, running_mean, running_var, epsilon=eps)


@register_converter(Normalize, ignore=("channels",))
def convert_input_normalization(
    node: NodeContext, x: Value, mean: Tensor, variance: Tensor, eps: float
) -> Value:
    return convert_batch_norm(node, x, None, None, mean, variance, eps)


@register_converter(nn.Linear, ignore=("in_features", "out_features"))
def convert_linear(node: NodeContext, x: Value, weight: Tensor, bias: Tensor | None) -> Value:
    """Emit a Gemm. Shape inference rejects an input that is not a matrix."""
    return node.emit("Gemm", x, weight, bias, transB=1)


@register_converter(
    nn.Embedding,
    ignore=("num_embeddings", "embedding_dim", "padding_idx", "scale_grad_by_freq", "sparse"),
)
def convert_embedding(node: NodeContext, indices: Value, weight: Tensor) -> Value:
    table = node.graph.add_initializer(weight, f"{node.fx_node.name}.table")
    return node.emit("Gather", table, indices)


@register_converter(nn.Identity, nn.Dropout, nn.Dropout2d, Tensor.contiguous, ignore=("p",))
def convert_identity(node: NodeContext, x: Value) -> Value:
    return x


@register_converter(nn.ReLU, functional.relu, torch.relu, torch.relu_, Tensor.relu, Tensor.relu_)
def convert_relu(node: NodeContext, x: Value) -> Value:
    return node.emit("Relu", x)


@register_converter(nn.ReLU6, ignore=("min_value", "max_value"))
def convert_relu6(node: NodeContext, x: Value, min_val: float, max_val: float) -> Value:
    return node.emit("Clip", x, torch.tensor(float(min_val)), torch.tensor(float(max_val)))


@register_converter(nn.Sigmoid, torch.sigmoid, Tensor.sigmoid)
def convert_sigmoid(node: NodeContext, x: Value) -> Value:
    return node.emit("Sigmoid", x)


@register_converter(nn.Tanh, torch.tanh, Tensor.tanh)
def convert_tanh(node: NodeContext, x: Value) -> Value:
    return node.emit("Tanh", x)


@register_converter(nn.Hardsigmoid, functional.hardsigmoid)
def convert_hard_sigmoid(node: NodeContext, x: Value) -> Value:
    return node.emit("HardSigmoid", x, alpha=_HARD_SIGMOID_SLOPE)


@register_converter(nn.SiLU)
def convert_silu(node: NodeContext, x: Value) -> Value:
    return node.emit("Mul", x, node.emit("Sigmoid", x, suffix=".gate"))


@register_converter(nn.Hardswish)
def convert_hard_swish(node: NodeContext, x: Value) -> Value:
    gate = node.emit("HardSigmoid", x, suffix=".gate", alpha=_HARD_SIGMOID_SLOPE)
    return node.emit("Mul", x, gate)


@register_converter(nn.Softmax, functional.softmax, torch.softmax, Tensor.softmax, overload="int")
def convert_softmax(node: NodeContext, x: Value, dim: int | None) -> Value:
    return _emit_softmax(node, "Softmax", x, dim)


@register_converter(
    nn.LogSoftmax, functional.log_softmax, torch.log_softmax, Tensor.log_softmax, overload="int"
)
def convert_log_softmax(node: NodeContext, x: Value, dim: int | None) -> Value:
    return _emit_softmax(node, "LogSoftmax", x, dim)


@register_converter(nn.MaxPool2d)
def convert_max_pool(
    node: NodeContext,
    x: Value,
    kernel_size: IntOrPair,
    stride: IntOrPair,
    padding: IntOrPair,
    ceil_mode: bool,
) -> Value:
    window = _create_window_attributes(node, kernel_size, stride, padding, ceil_mode)
    return node.emit("MaxPool", x, **window)


@register_converter(nn.AvgPool2d, AveragePool)
def convert_average_pool(
    node: NodeContext,
    x: Value,
    kernel_size: IntOrPair,
    stride: IntOrPair,
    padding: IntOrPair,
    ceil_mode: bool,
    count_include_pad: bool,
) -> Value:
    if ceil_mode and count_include_pad:
        node.reject_argument(
            "count_include_pad",
            count_include_pad,
            "With ceil_mode=True, runtimes disagree on whether a window's overhang is padding. "
            "Use count_include_pad=False.",
        )
    window = _create_window_attributes(node, kernel_size, stride, padding, ceil_mode)
    return node.emit("AveragePool", x, **window, count_include_pad=int(count_include_pad))


@register_converter(nn.AdaptiveAvgPool2d)
def convert_global_pool(node: NodeContext, x: Value, output_size: IntOrPair) -> Value:
    if _expand_pair(output_size) != [1, 1]:
        node.reject_argument("output_size", output_size, "Use output_size=1, or nn.AvgPool2d.")
    return node.emit("GlobalAveragePool", x)


@register_converter(nn.Upsample, functional.interpolate)
def convert_interpolate(
    node: NodeContext,
    x: Value,
    size: IntOrPair | None,
    scale_factor: float | Sequence[float] | None,
    mode: str,
    align_corners: bool | None,
    recompute_scale_factor: bool | None,
) -> Value:
    """Emit a nearest or bilinear Resize of an NCHW tensor.

    It uses scales, which suit any batch size, if they are exact in float32, and sizes otherwise.
    """
    if mode not in ("nearest", "bilinear"):
        node.reject_argument("mode", mode, "Use mode='nearest' or mode='bilinear'.")
    node.qualify_name()
    shape = node.graph.infer_shape(x)
    if len(shape) != 4:
        node.fail(f"its input has shape {shape}", "Only NCHW inputs are supported.")
    if size is None:
        factors = _expand_pair(scale_factor)
        exact_size = [side * factor for side, factor in zip(shape[2:], factors, strict=True)]
        size = [math.floor(side) for side in exact_size]
        if size != exact_size and not recompute_scale_factor:
            node.reject_argument(
                "scale_factor",
                scale_factor,
                f"It gives the fractional size {exact_size}, which runtimes round differently. "
                "Pass size instead.",
            )
    output_size = _expand_pair(size)
    sides = list(zip(shape[2:], output_size, strict=True))
    attributes: dict[str, Any]
    if mode == "bilinear":
        transformation = "align_corners" if align_corners else "half_pixel"
        attributes = {"mode": "linear", "coordinate_transformation_mode": transformation}
    elif all(_has_unambiguous_nearest_indices(*side) for side in sides):
        attributes = {
            "mode": "nearest",
            "nearest_mode": "floor",
            "coordinate_transformation_mode": "asymmetric",
        }
    else:
        node.reject_argument(
            "size",
            size,
            f"For an input of size {shape[2:]}, PyTorch and ONNX would select different pixels. "
            "Use a multiple of the input size, or mode='bilinear'.",
        )
    scales = torch.tensor([1, 1, *(new / old for old, new in sides)], dtype=torch.float32)
    output_shape = shape[:2] + output_size
    if (scales.double() * torch.tensor(shape)).tolist() == output_shape:
        return node.emit("Resize", x, None, scales, **attributes)
    return node.emit("Resize", x, None, None, torch.tensor(output_shape), **attributes)


def _has_unambiguous_nearest_indices(input_size: int, output_size: int) -> bool:
    """Return whether multiplying by the ratio (PyTorch) and dividing by its inverse agree."""
    positions = np.arange(output_size, dtype=np.float32)
    torch_indices = np.floor(positions * np.float32(input_size / output_size))
    return np.array_equal(torch_indices, np.floor(positions / np.float32(output_size / input_size)))


def _emit_conv(
    node: NodeContext,
    x: Value,
    weight: Tensor,
    bias: Tensor | None,
    stride: IntOrPair,
    pads: Sequence[int],
    dilation: IntOrPair,
    groups: int,
) -> Value:
    if norm := node.fuse_next_module(nn.BatchNorm2d):
        statistics = norm["running_mean"], norm["running_var"], norm["eps"]
        weight, bias = fuse_conv_bn_weights(weight, bias, *statistics, norm["weight"], norm["bias"])
    # detach() gives each Conv its own initializers, which INT8 equalization rescales.
    return node.emit(
        "Conv",
        x,
        weight.detach(),
        None if bias is None else bias.detach(),
        kernel_shape=list(weight.shape[2:]),
        strides=_expand_pair(stride),
        pads=pads,
        dilations=_expand_pair(dilation),
        group=groups,
    )


def _emit_softmax(node: NodeContext, op_type: str, x: Value, dim: int | None) -> Value:
    if dim is None:
        node.reject_argument("dim", dim, "Pass dim explicitly.")
    return node.emit(op_type, x, axis=dim)


def _create_window_attributes(
    node: NodeContext,
    kernel_size: IntOrPair,
    stride: IntOrPair,
    padding: IntOrPair,
    ceil_mode: bool,
) -> dict[str, Any]:
    kernel_shape, strides, pads = map(_expand_pair, (kernel_size, stride, padding))
    axes = zip(kernel_shape, strides, pads, strict=True)
    if ceil_mode and any(step + pad > size for size, step, pad in axes):
        node.reject_argument(
            "ceil_mode",
            ceil_mode,
            "If stride + padding exceeds kernel_size, the last window can start outside the "
            "input, and only PyTorch drops that window. Use ceil_mode=False.",
        )
    return {
        "kernel_shape": kernel_shape,
        "strides": strides,
        "pads": pads * 2,
        "ceil_mode": int(ceil_mode),
    }


def _expand_pair(value: Any) -> list[Any]:
    """Return `[height, width]` for an option that may be given once for both axes."""
    values = list(value) if isinstance(value, list | tuple) else [value]
    return values * 2 if len(values) == 1 else values
