"""Counts the multiply-adds, stored weights and memory of an ONNX graph."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

import onnx

from edgenas.core.records import Stage

Shapes = dict[str, list[int]]

_CONV_WEIGHT_INPUT_INDICES = {"Conv": 1, "ConvInteger": 1, "QLinearConv": 3}
_MATMUL_OPS = {"MatMul", "MatMulInteger", "QLinearMatMul", "Gemm"}
_QUANTIZATION_OPS = {"QuantizeLinear", "DequantizeLinear"}
# These operators contain multiply-adds that have no counting rule.
_UNCOUNTABLE_OPS = {"Attention", "DeformConv", "Einsum", "GRU", "If", "LSTM", "Loop", "RNN", "Scan"}
_LAYER_LABELS = {
    "MaxPool": "max-pool",
    "AveragePool": "average pool",
    "GlobalAveragePool": "global pool",
    "Add": "sum",
    "Gemm": "linear",
    "ConvTranspose": "transposed conv",
    "Resize": "resize",
}
_FEATURE_STAGE_PATTERN = re.compile(r"(?P<prefix>(?:[^.]+\.)*?features\.)(?P<stage>[^.]+)")
# A node name without a dot is a top-level layer's or a function's. The operator tells them apart.
_LAYER_OPS = {"BatchNormalization", "Conv", *_LAYER_LABELS} - {"Add"}
_FUNCTIONAL_LAYER_PATTERN = re.compile(r"(conv2d|interpolate)(_\d+)?")
# ONNX Runtime was measured at up to 6.1 times the weights plus 5 times the largest tensor.
_WEIGHT_COPY_COUNT, _LIVE_TENSOR_COUNT = 7, 6
_FLOAT32_BYTES = 4


class UncountableError(Exception):
    """The graph contains multiply-adds that cannot be counted."""


def count_macs_by_node(model: onnx.ModelProto) -> dict[str, int]:
    """Return the multiply-adds of each convolution and matrix product, by node name.

    `model` must have inferred shapes. Raises UncountableError if the count would be incomplete.
    """
    shapes = _collect_shapes(model.graph)

    def get_shape(name: str) -> list[int]:
        if not shapes.get(name) or not all(shapes[name]):
            raise UncountableError(f"the shape of tensor {name!r} is known only at run time")
        return shapes[name]

    counts: dict[str, int] = {}
    for node in model.graph.node:
        is_standard = node.domain in ("", "ai.onnx") or node.op_type in _QUANTIZATION_OPS
        if node.op_type in _UNCOUNTABLE_OPS or not is_standard:
            raise UncountableError(f"there is no counting rule for the operator {node.op_type}")
        if node.op_type in _CONV_WEIGHT_INPUT_INDICES:
            weight_shape = get_shape(node.input[_CONV_WEIGHT_INPUT_INDICES[node.op_type]])
            macs = math.prod(get_shape(node.output[0])) * math.prod(weight_shape[1:])
        elif node.op_type == "ConvTranspose":
            macs = math.prod(get_shape(node.input[0])) * math.prod(get_shape(node.input[1])[1:])
        elif node.op_type in _MATMUL_OPS:
            is_transposed = any(
                attribute.name == "transA" and attribute.i for attribute in node.attribute
            )
            output_size = math.prod(get_shape(node.output[0]))
            macs = output_size * get_shape(node.input[0])[0 if is_transposed else -1]
        else:
            continue
        counts[node.name] = counts.get(node.name, 0) + macs
    return counts


def summarize_stages(model: onnx.ModelProto) -> list[Stage]:
    """Return the layers, output shape and multiply-adds of each stage of a converted model.

    Node names must be module paths, as `convert_to_onnx` writes them. Each `features.NAME`, under
    any prefix, is the stage NAME, and each other top-level module after the features is a stage.
    Earlier nodes belong to "stem".
    """
    macs, shapes = count_macs_by_node(model), _collect_shapes(model.graph)
    return [
        Stage(
            name=name,
            layers=_describe_layers(nodes, shapes),
            output_shape=shapes[nodes[-1].output[0]][1:],
            macs=sum(macs.pop(node.name, 0) for node in nodes),
        )
        for name, nodes in _group_nodes_by_stage(model.graph.node).items()
    ]


def estimate_runtime_bytes(model: onnx.ModelProto) -> int:
    """Return an upper estimate of the memory that a runtime needs to load and run `model`."""
    graph = model.graph
    shapes = (value.type.tensor_type.shape for value in (*graph.input, *graph.value_info))
    max_size = max((math.prod(dim.dim_value for dim in shape.dim) for shape in shapes), default=0)
    value_count = _WEIGHT_COPY_COUNT * count_stored_weights(model) + _LIVE_TENSOR_COUNT * max_size
    return _FLOAT32_BYTES * value_count


def count_stored_weights(model: onnx.ModelProto) -> int:
    """Return the number of initializer values, without shapes, indices, scales and zero points."""
    excluded_names = {
        name
        for node in model.graph.node
        if node.op_type in _QUANTIZATION_OPS or node.op_type == "Resize"
        for name in node.input[1:]
    }
    return sum(
        math.prod(tensor.dims)
        for tensor in model.graph.initializer
        if tensor.data_type != onnx.TensorProto.INT64 and tensor.name not in excluded_names
    )


def _group_nodes_by_stage(nodes: Iterable[onnx.NodeProto]) -> dict[str, list[onnx.NodeProto]]:
    nodes_by_stage = defaultdict(list)
    stage, features_prefix = "stem", ""
    for node in nodes:
        match = _FEATURE_STAGE_PATTERN.match(node.name)
        if match and features_prefix in ("", match["prefix"]):
            stage, features_prefix = match["stage"], match["prefix"]
        elif features_prefix and (module_name := _get_top_level_module(node)):
            # The module that contains the features is not a stage of its own.
            stage = stage if features_prefix.startswith(f"{module_name}.") else module_name
        nodes_by_stage[stage].append(node)
    return nodes_by_stage


def _get_top_level_module(node: onnx.NodeProto) -> str | None:
    """Return None for a function such as a sum, which stays in the preceding node's stage."""
    is_layer = node.op_type in _LAYER_OPS and not _FUNCTIONAL_LAYER_PATTERN.fullmatch(node.name)
    return node.name.partition(".")[0] if is_layer or "." in node.name else None


def _collect_shapes(graph: onnx.GraphProto) -> Shapes:
    return {tensor.name: list(tensor.dims) for tensor in graph.initializer} | {
        value.name: [dim.dim_value for dim in value.type.tensor_type.shape.dim]
        for value in (*graph.input, *graph.value_info, *graph.output)
    }


def _describe_layers(nodes: Sequence[onnx.NodeProto], shapes: Shapes) -> str:
    counts = Counter(filter(None, (_describe_layer(node, shapes) for node in nodes)))
    return ", ".join(
        f"{label} \N{MULTIPLICATION SIGN}{count}" if count > 1 else label
        for label, count in counts.items()
    )


def _describe_layer(node: onnx.NodeProto, shapes: Shapes) -> str | None:
    if node.op_type != "Conv":
        return _LAYER_LABELS.get(node.op_type)
    attributes = {
        attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute
    }
    _, channels_per_group, height, width = shapes[node.input[1]]
    words = []
    if attributes["strides"][0] > 1:
        words.append("strided")
    if attributes["dilations"][0] > 1:
        words.append("dilated")
    if attributes["group"] == 1:
        kind = "conv"
    else:
        kind = "depthwise" if channels_per_group == 1 else "grouped conv"
    return " ".join([*words, f"{height}x{width}", kind])
