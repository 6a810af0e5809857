"""Adapts a model's inputs and outputs for deployment."""

import onnx
from onnx import helper, numpy_helper

from edgenas.core.errors import EdgenasError

_RESIZE_SIZES_INDEX = 3


def apply_interface(model: onnx.ModelProto, *, softmax: bool, max_batch: int) -> onnx.ModelProto:
    """Return a copy of `model` with the requested interface.

    `softmax` replaces the first output with its softmax, named `probabilities`. A `max_batch`
    above 1 makes axis 0 of each input and output dynamic.
    """
    adapted = onnx.ModelProto()
    adapted.CopyFrom(model)
    graph = adapted.graph
    if softmax:
        logits_name = graph.output[0].name
        graph.node.append(
            helper.make_node("Softmax", [logits_name], ["probabilities"], "softmax", axis=1)
        )
        graph.output[0].name = "probabilities"
    if max_batch > 1:
        _require_variable_batch_size(graph, max_batch)
        for value in (*graph.input, *graph.output):
            value.type.tensor_type.shape.dim[0].dim_param = "batch"
    graph.ClearField("value_info")
    return onnx.shape_inference.infer_shapes(adapted, strict_mode=True)


def _require_variable_batch_size(graph: onnx.GraphProto, max_batch: int) -> None:
    """Reject a node with a constant batch size, which would mix the examples of a batch."""
    initializers = {tensor.name: tensor for tensor in graph.initializer}
    for node in graph.node:
        has_sizes = node.op_type == "Resize" and len(node.input) > _RESIZE_SIZES_INDEX
        if (has_sizes or node.op_type == "Reshape") and node.input[0] not in initializers:
            shape = numpy_helper.to_array(initializers[node.input[-1]]).tolist()
            if shape and shape[0] > 0:
                raise EdgenasError(
                    f"--max-batch {max_batch} needs a variable batch size, but node {node.name!r} "
                    f"has the fixed output shape {shape}. Use --max-batch 1."
                )
