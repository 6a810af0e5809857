"""Copying a model with a new list of nodes."""

from collections.abc import Callable

import onnx


def rewrite_nodes(
    model: onnx.ModelProto, create_nodes: Callable[[onnx.GraphProto], list[onnx.NodeProto]]
) -> onnx.ModelProto:
    """Return a copy with inferred shapes. `create_nodes` may modify the copy's graph."""
    rewritten = onnx.ModelProto()
    rewritten.CopyFrom(model)
    graph = rewritten.graph
    nodes = create_nodes(graph)
    graph.ClearField("node")
    graph.node.extend(nodes)
    graph.ClearField("value_info")
    return onnx.shape_inference.infer_shapes(rewritten, strict_mode=True)
