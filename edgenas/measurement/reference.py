"""The reference model. Its workload resembles a candidate's, so both latencies drift together."""

import functools
from itertools import pairwise

import numpy as np
import onnx
from onnx import helper, numpy_helper

_CHANNELS = (3, 32, 32, 48, 64, 64)


@functools.cache
def build_reference_model() -> onnx.ModelProto:
    """Return five 3x3 convolutions on a 32x32 image.

    The graph is built directly in ONNX, so that timing an ONNX file does not import torch.
    """
    rng = np.random.default_rng(0)
    nodes, weights = [], []
    for index, (in_channels, out_channels) in enumerate(pairwise(_CHANNELS)):
        values = rng.normal(0, (9 * in_channels / 2) ** -0.5, (out_channels, in_channels, 3, 3))
        weights.append(numpy_helper.from_array(values.astype(np.float32), f"w{index}"))
        strides = [2, 2] if in_channels != out_channels else [1, 1]
        nodes += [
            helper.make_node(
                "Conv", [f"x{index}", f"w{index}"], [f"y{index}"], pads=[1] * 4, strides=strides
            ),
            helper.make_node("Relu", [f"y{index}"], [f"x{index + 1}"]),
        ]
    graph = helper.make_graph(
        nodes,
        "reference",
        [helper.make_tensor_value_info("x0", onnx.TensorProto.FLOAT, [1, 3, 32, 32])],
        [helper.make_tensor_value_info(nodes[-1].output[0], onnx.TensorProto.FLOAT, [1, 64, 4, 4])],
        weights,
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
