"""Equalizes the ranges of an activation's channels, which share one INT8 scale.

Each channel is divided by a factor, and the weights that read it are multiplied by that factor, so
the outputs do not change. Without this, a pretrained MobileNet has chance accuracy in INT8.
"""

from collections import defaultdict
from collections.abc import Mapping

import numpy as np
import onnx
from onnx import helper, numpy_helper

# Each depthwise filter has its own scale, so it absorbs the whole factor without error.
_DEPTHWISE_EXPONENT, _DENSE_EXPONENT = 1.0, 0.75
_MIN_RANGE_FRACTION = 1 / 256


def find_equalizable_tensors(graph: onnx.GraphProto) -> dict[str, onnx.NodeProto]:
    """Map each tensor that only convolutions read to the node that can absorb its division.

    That node is the Conv that produces the tensor, directly or through a Relu, or a Mul, which a
    runtime fuses with a second Mul. The graph's outputs must keep their scale, so are excluded.
    """
    consumers = _map_consumers(graph)
    producers = {node.output[0]: node for node in graph.node}
    output_names = {value.name for value in graph.output}
    equalizable = {}
    for name, node in producers.items():
        if node.op_type == "Relu" and len(consumers[node.input[0]]) == 1:
            node = producers.get(node.input[0], node)
            is_scalable = node.op_type == "Conv"
        else:
            is_scalable = node.op_type in ("Conv", "Mul")
        if (
            is_scalable
            and {consumer.op_type for consumer in consumers[name]} == {"Conv"}
            and output_names.isdisjoint((name, node.output[0]))
        ):
            equalizable[name] = node
    return equalizable


def equalize_channels(
    model: onnx.ModelProto, channel_maxima: Mapping[str, np.ndarray] | None = None
) -> onnx.ModelProto:
    """Return an equalized copy of the FP32 `model`.

    `channel_maxima` holds the maximum magnitude of each channel of each equalizable tensor.
    Without it, all factors are 1, and the copy only gains the nodes that equalization adds.
    """
    equalized = onnx.ModelProto()
    equalized.CopyFrom(model)
    graph = equalized.graph
    consumers = _map_consumers(graph)
    initializers = {tensor.name: tensor for tensor in graph.initializer}
    shapes = {value.name: value.type.tensor_type.shape for value in graph.value_info}
    inserted_nodes = {}
    for name, producer in find_equalizable_tensors(graph).items():
        weights = [initializers[consumer.input[1]] for consumer in consumers[name]]
        factors = np.ones(shapes[name].dim[1].dim_value, np.float32)
        if channel_maxima is not None and (maxima := channel_maxima[name]).any():
            is_depthwise = all(weight.dims[1] == 1 for weight in weights)
            exponent = _DEPTHWISE_EXPONENT if is_depthwise else _DENSE_EXPONENT
            factors = np.maximum(maxima / maxima.max(), _MIN_RANGE_FRACTION) ** exponent
            for weight in weights:
                _scale_initializer(weight, factors.reshape(-1, weight.dims[1]))
            if producer.op_type == "Conv":
                for parameter_name in producer.input[1:]:
                    _scale_initializer(initializers[parameter_name], 1 / factors)
        if producer.op_type == "Mul":
            # These suffixes are part of the latency cache's key.
            unscaled_name, scale_name = f"{name}.uneven", f"{name}.evening"
            scales = 1 / factors[:, None, None]
            graph.initializer.append(numpy_helper.from_array(scales, scale_name))
            inserted_nodes[unscaled_name] = helper.make_node(
                "Mul", [unscaled_name, scale_name], [name], scale_name
            )
            producer.output[0] = unscaled_name
    nodes = []
    for node in graph.node:
        nodes.append(node)
        if node.output[0] in inserted_nodes:
            nodes.append(inserted_nodes[node.output[0]])
    graph.ClearField("node")
    graph.node.extend(nodes)
    return equalized


def _scale_initializer(tensor: onnx.TensorProto, factors: np.ndarray) -> None:
    """Multiply in place by `factors`, of shape (filter groups,) or (filter groups, inputs)."""
    values = numpy_helper.to_array(tensor)
    rows = factors.repeat(len(values) // len(factors), axis=0)
    scaled = values * rows.reshape(rows.shape + (1,) * (values.ndim - rows.ndim))
    tensor.CopyFrom(numpy_helper.from_array(scaled.astype(np.float32), tensor.name))


def _map_consumers(graph: onnx.GraphProto) -> dict[str, list[onnx.NodeProto]]:
    consumers = defaultdict(list)
    for node in graph.node:
        for name in node.input:
            consumers[name].append(node)
    return consumers
