"""Converts a torch module to ONNX directly from its `torch.fx` trace.

This takes milliseconds where `torch.onnx.export` takes seconds, and writes the same file under
every torch version. `converters` describes how to add support for an operation.
"""

import operator
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import torch
from torch import Tensor, fx, nn

from edgenas.core.records import ImageSize

# These two modules are imported for their registrations.
from edgenas.onnx_graph import layer_converters, tensor_converters  # noqa: F401
from edgenas.onnx_graph.converters import (
    ConversionError,
    NodeContext,
    find_forward_override,
    has_converter,
)
from edgenas.onnx_graph.graph_builder import GraphBuilder, Value


def convert_image_model(
    model: nn.Module, input_size: ImageSize, outputs: Sequence[str] = ("logits",)
) -> onnx.ModelProto:
    """Convert a model whose only argument, named `input` in the graph, is a float32 NCHW image."""
    return convert_to_onnx(model, {"input": np.empty((1, 3, *input_size), np.float32)}, outputs)


def convert_to_onnx(
    model: nn.Module, inputs: Mapping[str, np.ndarray], outputs: Sequence[str]
) -> onnx.ModelProto:
    """Return the ONNX graph of `model` in inference mode, with inferred shapes.

    `inputs` gives the name, dtype and shape of each argument of `forward`, and `outputs` names
    each tensor that it returns. A module's node is named after the module's path. Raises
    ConversionError if any operation or argument cannot be converted exactly.
    """
    trace = _trace_model(model)
    with torch.no_grad():
        return _TraceConverter(model, inputs).convert_trace(trace, outputs)


class _Tracer(fx.Tracer):
    def is_leaf_module(self, module: nn.Module, name: str) -> bool:
        """Stop at registered types and torch's own layers, and trace into all other subclasses."""
        return has_converter(type(module)) or super().is_leaf_module(module, name)


def _trace_model(model: nn.Module) -> fx.Graph:
    prefix = f"Cannot convert {type(model).__name__} to ONNX"
    # fx calls the root's `forward` through its type, which bypasses hooks.
    if override := find_forward_override(model):
        raise ConversionError(
            f"{prefix}: {override} is not supported. Remove it before the conversion."
        )
    tracer = _Tracer()
    training_modules = [module for module in model.modules() if module.training]
    try:
        return tracer.trace(model.eval())
    except fx.proxy.TraceError as error:
        paths = [path for path, _ in tracer.module_stack.values()]
        location = f"module {paths[-1]!r}" if paths else "the model"
        raise ConversionError(
            f"{prefix}: the forward method of {location} cannot be traced ({error}). "
            "Remove its data-dependent control flow, or add a converter for its exact type with "
            "register_converter."
        ) from error
    finally:
        # Restored per module, since `train()` would also unfreeze layers in inference mode.
        for module in training_modules:
            vars(module)["training"] = True  # Module.__setattr__ is slow


class _TraceConverter:
    """Runs each fx node's converter, in order."""

    def __init__(self, model: nn.Module, inputs: Mapping[str, np.ndarray]) -> None:
        self._model, self._modules = model, dict(model.named_modules())
        self._input_names = list(inputs)
        self._graph = GraphBuilder(inputs)
        self._results: dict[fx.Node, Any] = {}
        self._constant_names: dict[Tensor, str] = {}
        self._inplace_writers: dict[str, NodeContext] = {}
        """The in-place operation that overwrote each base tensor."""

    def convert_trace(self, trace: fx.Graph, output_names: Sequence[str]) -> onnx.ModelProto:
        *nodes, output_node = trace.nodes
        placeholders = [node for node in nodes if node.op == "placeholder"]
        self._require_count("inputs", self._input_names, len(placeholders))
        for node, name in zip(placeholders, self._input_names, strict=True):
            self._results[node] = Value(name, name)
        for node in nodes:
            if node.op == "get_attr":
                constant = operator.attrgetter(str(node.target))(self._model).detach()
                self._results[node], self._constant_names[constant] = constant, node.name
            elif node not in self._results:  # a placeholder or a fused node already has a result
                self._convert_call(node)
        outputs: list[Value] = []
        fx.map_arg(output_node.args, lambda node: outputs.extend(self._collect_outputs(node)))
        self._require_count("outputs", output_names, len(outputs))
        return self._graph.build_model(dict(zip(output_names, outputs, strict=True)))

    def _convert_call(self, fx_node: fx.Node) -> None:
        node = NodeContext(fx_node, self._graph, self._modules, self._constant_names)
        converter = node.get_converter()
        args = fx.map_arg(fx_node.args, self._get_result)
        kwargs = fx.map_arg(fx_node.kwargs, self._get_result) if fx_node.kwargs else {}
        operand, arguments = converter.bind_arguments(node, args, kwargs)
        result = self._results[fx_node] = converter.function(node, operand, **arguments)
        if node.fused_node is not None:
            self._results[node.fused_node] = result
        if result is not operand and _is_inplace(node):
            if not isinstance(operand, Value):
                node.fail("it modifies a constant in place", "Use the out-of-place operation.")
            self._inplace_writers[operand.base_name] = node

    def _get_result(self, fx_node: fx.Node) -> Any:
        """Return the converted result of `fx_node`, unless it has been overwritten since."""
        result = self._results[fx_node]
        if isinstance(result, Value) and result.base_name in self._inplace_writers:
            self._inplace_writers[result.base_name].fail(
                f"inplace=True overwrites {fx_node.name!r}, which is read again later",
                "Use the out-of-place operation.",
            )
        return result

    def _collect_outputs(self, fx_node: fx.Node) -> Sequence[Value]:
        result = self._get_result(fx_node)
        if isinstance(result, Tensor):
            return [self._graph.add_initializer(result, fx_node.name)]
        return [result] if isinstance(result, Value) else result

    def _require_count(self, parameter: str, names: Sequence[str], expected_count: int) -> None:
        if len(names) != expected_count:
            raise ValueError(
                f"{parameter} has {len(names)} names ({', '.join(names)}), but "
                f"{type(self._model).__name__}.forward has {expected_count} {parameter}."
            )


def _is_inplace(node: NodeContext) -> bool:
    if node.module is not None:
        return bool(vars(node.module).get("inplace"))
    # torch.nn.functional passes `inplace` to the tracer as a keyword.
    return node.target.__name__.endswith("_") or bool(node.fx_node.kwargs.get("inplace"))
