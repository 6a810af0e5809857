"""The registry of ONNX converters, keyed by exact module type, function or tensor method.

A converter takes a `NodeContext`, the call's first argument, and then any other arguments of the
call and attributes of the module, by name:

    @register_converter(nn.LeakyReLU, functional.leaky_relu)
    def convert_leaky_relu(node: NodeContext, x: Value, negative_slope: float) -> Value:
        return node.emit("LeakyRelu", x, alpha=negative_slope)

The converter's parameters declare what it consumes. Every other argument, and every other
attribute that the module's constructor takes, must have its default value or be in `ignore`.
Tensors that depend on the graph's inputs arrive as `Value`, and constants as `torch.Tensor`.
"""

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cached_property
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor, fx, nn

from edgenas.onnx_graph.graph_builder import GraphBuilder, Value

ConverterFunction = TypeVar("ConverterFunction", bound=Callable[..., Any])
Operand = Value | Tensor

_NO_DEFAULT: Any = inspect.Parameter.empty
_CONVERTERS: dict[Any, "Converter"] = {}


class ConversionError(NotImplementedError):
    """The model uses an operation, or an argument value, that has no exact ONNX conversion."""


def register_converter(
    *targets: Any, ignore: Collection[str] = (), overload: str = "default"
) -> Callable[[ConverterFunction], ConverterFunction]:
    """Return a decorator that registers a converter for each of `targets`.

    A target is a module type (which does not cover its subclasses), a function, or a method such
    as `Tensor.add`. `ignore` names the arguments and attributes that do not affect inference, or
    that the weights' shapes imply. A built-in function has no Python signature, so its arguments
    are bound to the ATen operator of the same name, with the given `overload`.
    """

    def register(function: ConverterFunction) -> ConverterFunction:
        for target in targets:
            if target in _CONVERTERS:
                raise ValueError(f"{target!r} already has an ONNX converter.")
            _CONVERTERS[target] = Converter(target, function, ignore, overload)
        return function

    return register


def has_converter(target: Any) -> bool:
    return target in _CONVERTERS


def find_forward_override(module: nn.Module) -> str | None:
    """Describe what makes a call of `module` differ from its type's `forward`, if anything."""
    for hook in module._forward_pre_hooks.values():
        return f"the forward pre-hook {hook!r}"
    for hook in module._forward_hooks.values():
        return f"the forward hook {hook!r}"
    if "forward" in vars(module):
        return f"the instance attribute forward={module.forward!r}"
    return None


class NodeContext:
    """One call in the trace, and the methods with which its converter extends the graph."""

    def __init__(
        self,
        fx_node: fx.Node,
        graph: GraphBuilder,
        modules: Mapping[str, nn.Module],
        constant_names: Mapping[Tensor, str],
    ) -> None:
        self.fx_node, self.graph = fx_node, graph
        self._modules, self._constant_names = modules, constant_names
        self.module = modules[str(fx_node.target)] if fx_node.op == "call_module" else None
        self.name = fx_node.name if self.module is None else str(fx_node.target)
        """The name of the ONNX node: a module's path, or a function's name in the trace."""
        self.fused_node: fx.Node | None = None
        """The later node that `fuse_next_module` absorbed into this one."""

    @property
    def target(self) -> Any:
        """The key of this call in the registry."""
        if self.module is not None:
            return type(self.module)
        if self.fx_node.op == "call_method":
            return getattr(Tensor, str(self.fx_node.target), self.fx_node.target)
        return self.fx_node.target

    def get_converter(self) -> "Converter":
        if (converter := _CONVERTERS.get(self.target)) is None:
            self.fail(
                f"no converter is registered for {self.module or self.fx_node.format_node()}",
                "Use a supported operation, or add a converter with register_converter.",
            )
        return converter

    def emit(
        self,
        op_type: str,
        *inputs: Operand | None,
        suffix: str = "",
        view_of: Operand | None = None,
        **attributes: Any,
    ) -> Value:
        """Add an ONNX node and return its output.

        Constant `inputs` become initializers, and None omits an optional input. All but one of
        the nodes of a call need a `suffix` for their names. Set `view_of` if PyTorch may return a
        view of that operand, so that in-place operations on either are detected.
        """
        name = self.fx_node.name + suffix
        input_names = self._resolve_inputs(inputs, name)
        self.graph.add_node(op_type, input_names, [name], self.name + suffix, **attributes)
        return Value(name, view_of.base_name if isinstance(view_of, Value) else name)

    def emit_views(
        self, op_type: str, x: Value, *inputs: Operand, output_count: int, **attributes: Any
    ) -> tuple[Value, ...]:
        """Add an ONNX node with several outputs, which are views of `x` in PyTorch."""
        names = [f"{self.fx_node.name}.part{index}" for index in range(output_count)]
        input_names = self._resolve_inputs((x, *inputs), self.fx_node.name)
        self.graph.add_node(op_type, input_names, names, self.name, **attributes)
        return tuple(Value(name, x.base_name) for name in names)

    def qualify_name(self) -> None:
        """Prefix a function's node name with the path of the module that calls the function."""
        if self.module is None and (stack := self.fx_node.meta.get("nn_module_stack")):
            path, _ = next(reversed(stack.values()))
            self.name = f"{path}.{self.fx_node.name}"

    def fuse_next_module(self, module_type: type[nn.Module]) -> dict[str, Any] | None:
        """Absorb this node's only user, if that user is a module of exactly `module_type`.

        Returns the validated attributes that the user's own converter would receive, or None if
        there is no such user. The caller's output then stands for the user's output.
        """
        if len(self.fx_node.users) != 1:
            return None
        (user,) = self.fx_node.users
        context = NodeContext(user, self.graph, self._modules, self._constant_names)
        if context.target is not module_type:
            return None
        self.fused_node = user
        return context.get_converter().bind_arguments(context, user.args, user.kwargs)[1]

    def reject_argument(self, name: str, value: Any, requirement: str) -> NoReturn:
        """Raise ConversionError for an argument or attribute whose value is not supported."""
        self.fail(f"{name}={value!r} is not supported", requirement)

    def fail(self, problem: str, advice: str) -> NoReturn:
        """Raise ConversionError with this node's name and operation."""
        operation = getattr(self.target, "__name__", self.target)
        raise ConversionError(
            f"Cannot convert node {self.name!r} ({operation}) to ONNX: {problem}. {advice}"
        )

    def _resolve_inputs(self, inputs: Sequence[Operand | None], output_name: str) -> list[str]:
        names, constant_count = [], 0
        for operand in inputs:
            if isinstance(operand, Value):
                names.append(operand.name)
            elif operand is None:
                names.append("")
            else:
                # A parameter that `forward` reads directly keeps its name, and is stored once.
                name = self._constant_names.get(operand) or f"{output_name}.{constant_count}"
                names.append(self.graph.add_initializer(operand, name).name)
                constant_count += 1
        while names and not names[-1]:
            names.pop()
        return names


class Converter:
    """A converter function for one target, and the checks of that target's arguments."""

    def __init__(
        self, target: Any, function: Callable[..., Any], ignore: Collection[str], overload: str
    ) -> None:
        self.function = function
        self._target, self._overload = target, overload
        # The driver handles `inplace` for all converters.
        self._ignored_names = {"inplace", *ignore}

    def bind_arguments(
        self, node: NodeContext, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[Any, dict[str, Any]]:
        """Return the call's first argument, and the keyword arguments for `function`.

        Raises ConversionError for a non-default value that `function` does not consume.
        """
        defaults = self._call_defaults
        if self._accepts_unpacked_list and len(args) > 1 and not _is_list(args[1]):
            args = (args[0], list(args[1:]))
        if len(args) > len(defaults):
            node.fail(
                f"it has {len(args)} positional arguments, and the limit is {len(defaults)}",
                f"The supported arguments are: {', '.join(defaults)}.",
            )
        arguments = {**defaults, **dict(zip(defaults, args, strict=False)), **kwargs}
        first_argument = arguments.pop(next(iter(defaults)))
        for name, value in arguments.items():
            if name not in self._consumed_defaults and name not in self._ignored_names:
                _require_default(node, name, value, defaults.get(name, _NO_DEFAULT))
        if (module := node.module) is not None:
            if override := find_forward_override(module):
                node.fail(f"{override} is not supported", "Remove it before the conversion.")
            attributes = vars(module)
            for name, default in self._unconsumed_attribute_defaults.items():
                if name in attributes:
                    _require_default(node, name, attributes[name], default)
        consumed = {}
        for name, default in self._consumed_defaults.items():
            value = arguments[name] if name in arguments else getattr(module, name, default)
            if value is _NO_DEFAULT:  # the converter's own default covers another overload
                value = default
            if value is _NO_DEFAULT:
                node.fail(f"the argument {name} is missing", f"Pass {name} explicitly.")
            consumed[name] = value
        return first_argument, consumed

    @cached_property
    def _consumed_defaults(self) -> dict[str, Any]:
        return _get_parameter_defaults(self.function, skip_count=2)

    @cached_property
    def _call_defaults(self) -> dict[str, Any]:
        """The target's parameters in order, with their default values."""
        if isinstance(self._target, type):
            return _get_parameter_defaults(self._target.forward, skip_count=1)  # type: ignore[attr-defined]
        if self._target is getattr:  # it has no signature
            return dict.fromkeys(("object", "name"), _NO_DEFAULT)
        if self._aten_arguments is None:
            return _get_parameter_defaults(self._target)
        return {
            "input" if argument.name == "self" else argument.name: (
                argument.default_value if argument.has_default_value() else _NO_DEFAULT
            )
            for argument in self._aten_arguments
        }

    @cached_property
    def _aten_arguments(self) -> list[Any] | None:
        """The schema's arguments, if the target is a built-in of torch."""
        target = self._target
        is_python_operator = getattr(target, "__module__", None) in ("_operator", "builtins")
        if isinstance(target, type) or inspect.isfunction(target) or is_python_operator:
            return None
        operator = getattr(getattr(torch.ops.aten, target.__name__), self._overload)
        return list(operator._schema.arguments)

    @cached_property
    def _accepts_unpacked_list(self) -> bool:
        """Whether `x.f(1, 2)` means `x.f([1, 2])`, as for `permute` and `view`."""
        arguments = self._aten_arguments or []
        return len(arguments) == 2 and isinstance(arguments[1].type, torch.ListType)

    @cached_property
    def _unconsumed_attribute_defaults(self) -> dict[str, Any]:
        """Constructor parameters of the module type and its bases that `function` does not take.

        A base class's default takes precedence, because converters are written for the base.
        """
        defaults: dict[str, Any] = {}
        for module_type in self._target.__mro__[: self._target.__mro__.index(nn.Module)]:
            for name, default in _get_parameter_defaults(module_type.__init__, 1).items():
                if default is not _NO_DEFAULT or name not in defaults:
                    defaults[name] = default
        handled_names = self._consumed_defaults.keys() | self._ignored_names
        return {name: default for name, default in defaults.items() if name not in handled_names}


def _get_parameter_defaults(function: Callable[..., Any], skip_count: int = 0) -> dict[str, Any]:
    parameters = list(inspect.signature(function).parameters.values())[skip_count:]
    return {
        parameter.name: parameter.default
        for parameter in parameters
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    }


def _require_default(node: NodeContext, name: str, value: Any, default: Any) -> None:
    # A layer may store a scalar option once per spatial axis, as in dilation=(1, 1).
    is_per_axis = _is_list(value) and not _is_list(default) and len(value) > 0
    for element in value if is_per_axis else [value]:
        if isinstance(element, Tensor) or element != default:
            if default is _NO_DEFAULT:
                node.reject_argument(name, value, f"The converter does not consume {name}.")
            node.reject_argument(name, value, f"Use the default, {name}={default!r}.")


def _is_list(value: Any) -> bool:
    return isinstance(value, list | tuple)
