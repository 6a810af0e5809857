"""Converts an FP32 graph to FP16 or INT8.

The precision is stored in the ONNX file, which every TensorRT version honors. Inputs and outputs
stay FP32.
"""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from edgenas.core.records import Precision
from edgenas.onnx_graph.quantization.equalization import equalize_channels
from edgenas.onnx_graph.quantization.qdq import insert_qdq
from edgenas.onnx_graph.rewriting import rewrite_nodes

_RESIZE_SCALES_INDEX = 2


def convert_precision(model: onnx.ModelProto, precision: Precision) -> onnx.ModelProto:
    """Return the FP32 `model` converted to `precision`.

    An INT8 result is uncalibrated, so it is only suitable for timing. `quantize_int8` calibrates.
    """
    if precision == "fp32":
        return model
    if precision == "fp16":
        return rewrite_nodes(model, _convert_to_fp16)
    # Calibration equalizes the model, so an uncalibrated model needs the same nodes.
    return insert_qdq(equalize_channels(model), None)


def detect_precision(model: onnx.ModelProto) -> Precision:
    """Return the lowest precision that the operators or initializers of `model` use."""
    if any("Linear" in node.op_type or "Integer" in node.op_type for node in model.graph.node):
        return "int8"
    has_fp16 = any(tensor.data_type == TensorProto.FLOAT16 for tensor in model.graph.initializer)
    return "fp16" if has_fp16 else "fp32"


def _convert_to_fp16(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    """Cast the initializers in place, and return the nodes with casts at the inputs and outputs."""
    # ONNX requires the scales of a Resize to be float32, whatever the type of its data.
    scale_names = {
        node.input[_RESIZE_SCALES_INDEX] for node in graph.node if node.op_type == "Resize"
    }
    for tensor in graph.initializer:
        if tensor.data_type == TensorProto.FLOAT and tensor.name not in scale_names:
            with np.errstate(over="ignore"):  # the comparison with PyTorch reports an overflow
                values = numpy_helper.to_array(tensor).astype(np.float16)
            tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))
    input_names, output_names = (
        [value.name for value in values if value.type.tensor_type.elem_type == TensorProto.FLOAT]
        for values in (graph.input, graph.output)
    )
    fp16_names = {name: f"{name}.fp16" for name in (*input_names, *output_names)}
    for node in graph.node:
        node.input[:] = [fp16_names.get(name, name) for name in node.input]
        node.output[:] = [fp16_names.get(name, name) for name in node.output]
    input_casts = [
        helper.make_node("Cast", [name], [fp16_names[name]], f"{name}.in", to=TensorProto.FLOAT16)
        for name in input_names
    ]
    output_casts = [
        helper.make_node("Cast", [fp16_names[name]], [name], f"{name}.out", to=TensorProto.FLOAT)
        for name in output_names
    ]
    return [*input_casts, *graph.node, *output_casts]
