"""Accumulates the nodes and initializers of an ONNX graph."""

import functools
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from torch import Tensor

from edgenas import __version__

OPSET = 17
_IR_VERSION = 8  # the IR version of opset 17
# Smaller weights are stored as 0: they produce subnormal products, which are slow on some CPUs.
_MIN_WEIGHT_MAGNITUDE = 1e-15
# Shape inference reads the values of shapes, axes and scales, but only the types of weights.
_MAX_SHAPE_OPERAND_SIZE = 64


@dataclass(slots=True)
class Value:
    """A tensor in the ONNX graph."""

    name: str
    base_name: str
    """The tensor whose storage this one shares in PyTorch: `name`, unless this is a view."""
    rank: int | None = None
    """The number of axes, if a converter knows it without shape inference."""


class GraphBuilder:
    """An ONNX graph under construction."""

    def __init__(self, inputs: Mapping[str, np.ndarray]) -> None:
        self._inputs = [
            helper.make_tensor_value_info(
                name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape
            )
            for name, array in inputs.items()
        ]
        self._nodes: list[onnx.NodeProto] = []
        self._initializers: dict[str, TensorProto] = {}
        self._node_name_counts: Counter[str] = Counter()
        self._value_infos = {value.name: value for value in self._inputs}
        self._inferred_node_count = 0

    def add_initializer(self, tensor: Tensor, name: str) -> Value:
        """Store `tensor` under `name`, unless an initializer with that name exists."""
        if name not in self._initializers:
            array = tensor.detach().cpu().numpy()
            if array.ndim and tensor.is_floating_point():
                array = np.where(np.abs(array) < _MIN_WEIGHT_MAGNITUDE, array.dtype.type(0), array)
            self._initializers[name] = numpy_helper.from_array(array, name)
        return Value(name, name)

    def add_node(
        self,
        op_type: str,
        input_names: Sequence[str],
        output_names: Sequence[str],
        name: str,
        **attributes: Any,
    ) -> None:
        """Append a node. A repeated `name` gets a suffix, as ONNX Runtime rejects duplicates."""
        self._node_name_counts[name] += 1
        if (count := self._node_name_counts[name]) > 1:
            name = f"{name}.call{count}"
        self._nodes.append(
            onnx.NodeProto(
                op_type=op_type,
                input=input_names,
                output=output_names,
                name=name,
                attribute=[_create_attribute(key, attributes[key]) for key in sorted(attributes)],
            )
        )

    def infer_shape(self, value: Value) -> list[int]:
        """Return the shape of `value`. This runs shape inference, so call it only if needed."""
        return [dim.dim_value for dim in self._infer_value_info(value).type.tensor_type.shape.dim]

    def is_float(self, value: Value) -> bool:
        """Return whether `value` is float32. This runs shape inference."""
        return self._infer_value_info(value).type.tensor_type.elem_type == TensorProto.FLOAT

    def build_model(self, outputs: Mapping[str, Value]) -> onnx.ModelProto:
        """Return the model with inferred shapes, after giving `outputs` their keys as names."""
        new_names: dict[str, str] = {}
        input_names = {value.name for value in self._inputs}
        for name, value in outputs.items():
            if any(value.name in names for names in (new_names, input_names, self._initializers)):
                self.add_node("Identity", [value.name], [name], name)
            else:
                new_names[value.name] = name
        for node in self._nodes:
            for names in (node.input, node.output):
                if not new_names.keys().isdisjoint(names):
                    names[:] = [new_names.get(name, name) for name in names]
        output_infos = [
            helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in outputs
        ]
        initializers = list(self._initializers.values())
        return _create_inferred_model(self._nodes, self._inputs, output_infos, initializers)

    def _infer_value_info(self, value: Value) -> onnx.ValueInfoProto:
        """Infer the nodes that were added since the last call, without copying their weights."""
        if value.name not in self._value_infos:
            nodes = self._nodes[self._inferred_node_count :]
            inputs, initializers = [], []
            for name in dict.fromkeys(name for node in nodes for name in node.input):
                if name in self._value_infos:
                    inputs.append(self._value_infos[name])
                elif (tensor := self._initializers.get(name)) is None:
                    continue
                elif len(tensor.dims) <= 1 and sum(tensor.dims) <= _MAX_SHAPE_OPERAND_SIZE:
                    initializers.append(tensor)
                else:
                    inputs.append(
                        helper.make_tensor_value_info(name, tensor.data_type, tensor.dims)
                    )
            graph = _create_inferred_model(nodes, inputs, [], initializers).graph
            self._value_infos |= {info.name: info for info in graph.value_info}
            self._inferred_node_count = len(self._nodes)
        return self._value_infos[value.name]


def _create_attribute(name: str, value: Any) -> onnx.AttributeProto:
    if type(value) is int:
        return _create_integer_attribute(name, value)
    if type(value) is list and all(type(element) is int for element in value):
        return _create_integer_attribute(name, tuple(value))
    return helper.make_attribute(name, value)


@functools.lru_cache(maxsize=1024)
def _create_integer_attribute(name: str, value: int | tuple[int, ...]) -> onnx.AttributeProto:
    """Cached, because `make_attribute` is slow and networks repeat a few strides and paddings."""
    return helper.make_attribute(name, value)


def _create_inferred_model(
    nodes: Sequence[onnx.NodeProto],
    inputs: Sequence[onnx.ValueInfoProto],
    outputs: Sequence[onnx.ValueInfoProto],
    initializers: Sequence[TensorProto],
) -> onnx.ModelProto:
    model = helper.make_model(
        helper.make_graph(nodes, "edgenas", inputs, outputs, initializers),
        opset_imports=[helper.make_opsetid("", OPSET)],
        ir_version=_IR_VERSION,
        producer_name="edgenas",
        producer_version=__version__,
    )
    return onnx.shape_inference.infer_shapes(model, strict_mode=True)
