"""Placing QuantizeLinear/DequantizeLinear pairs where TensorRT fuses them into INT8 kernels."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from edgenas.onnx_graph.rewriting import rewrite_nodes

INT8_MAX = 127
_UNCALIBRATED_RANGE = 4.0
# TensorRT 8.5 needs positive scales, and the scale of an all-zero channel would be 0.
_MIN_RANGE = 1e-6


def insert_qdq(model: onnx.ModelProto, ranges: Mapping[str, float] | None) -> onnx.ModelProto:
    """Return an INT8 copy of the FP32 `model`.

    `ranges` holds each activation's calibrated maximum magnitude. With None, the result has the
    right operators but not the right outputs.
    """
    return rewrite_nodes(model, lambda graph: _create_qdq_nodes(graph, ranges))


def _create_qdq_nodes(
    graph: onnx.GraphProto, ranges: Mapping[str, float] | None
) -> list[onnx.NodeProto]:
    """Return the nodes with QuantizeLinear/DequantizeLinear pairs, in TensorRT's format.

    That format is symmetric, with per-channel scales for float weights, and float biases.
    """
    initializers = {tensor.name: tensor for tensor in graph.initializer}
    quantized_inputs = find_quantized_inputs(graph)
    nodes: list[onnx.NodeProto] = []
    quantized_names: set[str] = set()

    def add_qdq_pair(name: str, value_range: np.ndarray | float, **attributes: Any) -> str:
        """Return the name of the dequantized tensor. Each tensor gets one pair."""
        if name not in quantized_names:
            quantized_names.add(name)
            scale = compute_int8_scale(value_range)
            parameters: dict[str, np.ndarray] = {
                f"{name}.scale": scale,
                f"{name}.zero": np.zeros(scale.shape, np.int8),
            }
            graph.initializer.extend(
                numpy_helper.from_array(values, key) for key, values in parameters.items()
            )
            for op_type, source, output in (
                ("QuantizeLinear", name, f"{name}.q"),
                ("DequantizeLinear", f"{name}.q", f"{name}.dq"),
            ):
                nodes.append(
                    helper.make_node(op_type, [source, *parameters], [output], output, **attributes)
                )
        return f"{name}.dq"

    for node in graph.node:
        for index, name in quantized_inputs.get(node.output[0], {}).items():
            node.input[index] = add_qdq_pair(name, ranges[name] if ranges else _UNCALIBRATED_RANGE)
        if node.op_type == "Conv" and node.output[0] in quantized_inputs:
            filters = numpy_helper.to_array(initializers[node.input[1]])
            filter_ranges = compute_filter_ranges(filters).flatten()
            node.input[1] = add_qdq_pair(node.input[1], filter_ranges, axis=0)
        nodes.append(node)
    return nodes


def find_quantized_inputs(graph: onnx.GraphProto) -> dict[str, dict[int, str]]:
    """Return the activations to quantize, as `{node's first output: {input index: input name}}`.

    TensorRT fuses a convolution, a residual sum and a ReLU into one INT8 kernel if the
    convolution's input and the sum's other operand are quantized, and nothing between them is.
    """
    convs = [node for node in graph.node if node.op_type == "Conv"]
    conv_outputs = {node.output[0] for node in convs}
    initializer_names = {tensor.name for tensor in graph.initializer}
    # A depthwise filter on the stem's output amplifies differences below any quantization step.
    fp32_outputs = {node.output[0] for node in convs[1:2] if _is_grouped(node)}
    inputs = {}
    for node in graph.node:
        if node.output[0] in fp32_outputs:
            continue
        if node.op_type in ("Conv", "GlobalAveragePool"):
            inputs[node.output[0]] = {0: node.input[0]}
        elif (
            node.op_type == "Add"
            and not conv_outputs.isdisjoint(node.input)
            and initializer_names.isdisjoint(node.input)
        ):
            index = 1 if node.input[0] in conv_outputs else 0
            inputs[node.output[0]] = {index: node.input[index]}
    return inputs


def compute_filter_ranges(filters: np.ndarray) -> np.ndarray:
    """Return each filter's maximum magnitude, with shape (filters, 1, 1, 1)."""
    return np.abs(filters).max(axis=(1, 2, 3), keepdims=True)


def compute_int8_scale(value_range: np.ndarray | float) -> np.ndarray:
    """Return the symmetric quantization step for magnitudes of up to `value_range`."""
    return np.asarray(np.maximum(value_range, _MIN_RANGE) / INT8_MAX, np.float32)


def _is_grouped(conv: onnx.NodeProto) -> bool:
    return any(attribute.name == "group" and attribute.i > 1 for attribute in conv.attribute)
