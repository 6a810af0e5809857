"""ONNX converters for tensor arithmetic and for changes of shape."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from edgenas.onnx_graph.converters import NodeContext, Operand, register_converter
from edgenas.onnx_graph.graph_builder import Value

_BATCH_SIZE = "batch"


def _register_arithmetic(
    op_type: str, python_operator: Callable[[Any, Any], Any], *torch_functions: Any
) -> None:
    """Register a binary operation between tensors, or between a tensor and a Python scalar."""

    @register_converter(*torch_functions, overload="Tensor")
    def convert_function(node: NodeContext, x: Operand | float, other: Operand | float) -> Operand:
        values = [operand for operand in (x, other) if isinstance(operand, Value)]
        if not values:  # folded, so that a convolution can use the result as its weight
            return python_operator(x, other)
        # ONNX has no type promotion, and its integer division truncates.
        needs_type_check = len(values) == 1 or op_type == "Div"
        if needs_type_check and not all(map(node.graph.is_float, values)):
            node.fail("an operand is not float32", "Pass float32 inputs to this operation.")
        operands = [
            operand if isinstance(operand, Value) else torch.as_tensor(operand, dtype=torch.float32)
            for operand in (x, other)
        ]
        return node.emit(op_type, *operands)

    @register_converter(python_operator)
    def convert_operator(node: NodeContext, a: Operand | float, b: Operand | float) -> Operand:
        return convert_function(node, a, b)


_register_arithmetic("Add", operator.add, torch.add, Tensor.add)
_register_arithmetic("Sub", operator.sub, torch.sub, Tensor.sub)
_register_arithmetic("Mul", operator.mul, torch.mul, Tensor.mul)
_register_arithmetic("Div", operator.truediv, torch.div, Tensor.div)


@register_converter(operator.neg, torch.neg, Tensor.neg)
def convert_negation(node: NodeContext, x: Operand) -> Value:
    return node.emit("Neg", x)


@register_converter(torch.matmul, Tensor.matmul)
def convert_matmul(node: NodeContext, x: Operand, other: Operand) -> Value:
    return node.emit("MatMul", x, other)


@register_converter(operator.matmul)
def convert_matmul_operator(node: NodeContext, a: Operand, b: Operand) -> Value:
    return convert_matmul(node, a, b)


@register_converter(torch.mean, Tensor.mean, overload="dim")
def convert_mean(
    node: NodeContext, x: Operand, dim: int | Sequence[int] | None, keepdim: bool
) -> Value:
    axes = [dim] if isinstance(dim, int) else dim
    if not axes:
        node.reject_argument("dim", dim, "Pass dim explicitly.")
    return node.emit("ReduceMean", x, axes=list(axes), keepdims=int(keepdim))


@register_converter(torch.cat)
def convert_cat(node: NodeContext, tensors: Sequence[Operand], dim: int) -> Value:
    return node.emit("Concat", *tensors, axis=dim)


@register_converter(Tensor.split)
def convert_split_method(
    node: NodeContext, x: Operand, split_size: int | Sequence[int], dim: int
) -> tuple[Operand, ...]:
    if isinstance(x, Tensor):
        return tuple(x.split(split_size, dim))
    if isinstance(split_size, int):
        length = _get_shape(node, x)[dim]
        sizes = [min(split_size, length - start) for start in range(0, length, split_size)]
    else:
        sizes = list(split_size)
    return node.emit_views("Split", x, torch.tensor(sizes), output_count=len(sizes), axis=dim)


@register_converter(torch.split)
def convert_split(
    node: NodeContext, x: Operand, split_size_or_sections: int | Sequence[int], dim: int
) -> tuple[Operand, ...]:
    return convert_split_method(node, x, split_size_or_sections, dim)


@register_converter(operator.getitem)
def convert_getitem(node: NodeContext, container: Any, b: Any) -> Any:
    """Select an output of a split or sizes of a shape, or slice a constant such as a weight."""
    indices = b if isinstance(b, tuple) else (b,)
    if any(isinstance(operand, Value) for operand in (container, *indices)):
        node.reject_argument(
            "index", b, "Only constants and the results of split can be indexed. Use split."
        )
    result = container[b]
    items = result if isinstance(result, tuple) else (result,)
    if node.fx_node.users and any(item is _BATCH_SIZE for item in items):
        node.fail(
            "it reads the batch size, which --max-batch makes dynamic", "Use -1 in its place."
        )
    return result


@register_converter(Tensor.size, overload="int")
def convert_size(node: NodeContext, x: Operand, dim: int | None = None) -> Any:
    """Return constant sizes, since the shapes in a graph are static except for axis 0."""
    shape = tuple(x.shape) if isinstance(x, Tensor) else (_BATCH_SIZE, *_get_shape(node, x)[1:])
    return shape if dim is None else convert_getitem(node, shape, dim)


@register_converter(getattr)
def convert_getattr(node: NodeContext, x: Operand, name: str) -> Any:
    if name != "shape":
        node.reject_argument("name", name, "The only supported tensor attribute is shape.")
    return convert_size(node, x)


@register_converter(torch.flatten, Tensor.flatten, overload="using_ints")
def convert_flatten(node: NodeContext, x: Operand, start_dim: int, end_dim: int) -> Value:
    trailing_shape = []
    if start_dim < 0 or end_dim != -1:
        shape = _get_shape(node, x)
        start_dim, trailing_shape = start_dim % len(shape), shape[end_dim % len(shape) + 1 :]
    # A 0 copies the input's size on that axis, so the batch size stays variable.
    output_shape = [0] * start_dim + [-1, *trailing_shape]
    output = node.emit("Reshape", x, torch.tensor(output_shape), view_of=x)
    output.rank = len(output_shape)
    return output


@register_converter(nn.Flatten)
def convert_flatten_module(node: NodeContext, x: Operand, start_dim: int, end_dim: int) -> Value:
    if (start_dim, end_dim) == (1, -1):
        return node.emit("Flatten", x, view_of=x)
    return convert_flatten(node, x, start_dim, end_dim)


@register_converter(torch.reshape, Tensor.reshape)
def convert_reshape(node: NodeContext, x: Operand, shape: Sequence[int]) -> Value:
    if not all(isinstance(size, int) and size != 0 for size in shape):
        node.reject_argument("shape", shape, "Each size must be a positive constant or -1.")
    return node.emit("Reshape", x, torch.tensor(list(shape), dtype=torch.int64), view_of=x)


@register_converter(Tensor.view)
def convert_view(node: NodeContext, x: Operand, size: Sequence[int]) -> Value:
    return convert_reshape(node, x, size)


@register_converter(torch.unsqueeze, Tensor.unsqueeze)
def convert_unsqueeze(node: NodeContext, x: Operand, dim: int) -> Value:
    return node.emit("Unsqueeze", x, torch.tensor([dim]), view_of=x)


@register_converter(torch.permute, Tensor.permute)
def convert_permute(node: NodeContext, x: Operand, dims: Sequence[int]) -> Value:
    return node.emit("Transpose", x, view_of=x, perm=[dim % len(dims) for dim in dims])


@register_converter(torch.transpose, Tensor.transpose, overload="int")
def convert_transpose(node: NodeContext, x: Operand, dim0: int, dim1: int) -> Value:
    rank = x.rank if isinstance(x, Value) else None
    dims = list(range(rank or len(_get_shape(node, x))))
    dims[dim0], dims[dim1] = dims[dim1], dims[dim0]
    return convert_permute(node, x, dims)


def _get_shape(node: NodeContext, x: Operand) -> list[int]:
    return list(x.shape) if isinstance(x, Tensor) else node.graph.infer_shape(x)
