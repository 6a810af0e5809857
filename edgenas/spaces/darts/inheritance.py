"""Transfers weights between networks of cells, across pruned ops and inserted cells."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from edgenas.spaces.darts.batched_ops import BatchedConv, BatchedReduce
from edgenas.spaces.darts.cells import EDGES_PER_NODE, INPUT_STATES
from edgenas.spaces.darts.layout import OPS
from edgenas.spaces.darts.modules import Cell
from edgenas.spaces.darts.supernet import Supernet

Location = str | tuple[int, int, str]
"""A module's name, or an edge's node, source and op."""


class TensorRole(NamedTuple):
    """Identifies a tensor by its function, independently of the module structure."""

    cell_id: int | None
    location: Location
    layer_index: int
    """The index among the layers that have tensors."""
    name: str


class TensorSlice(NamedTuple):
    """The rows of a tensor that belong to one op."""

    tensor: Tensor
    rows: slice


TensorSlices = dict[TensorRole, TensorSlice]


def get_module_slices(
    module: nn.Module, cell_id: int | None, location: Location, index: int = 0, count: int = 1
) -> TensorSlices:
    """Return the slices of op `index`, of the `count` ops that are batched in `module`."""
    slices = {}
    tensors_by_layer = (
        dict([*submodule.named_parameters(recurse=False), *submodule.named_buffers(recurse=False)])
        for submodule in module.modules()
    )
    for layer, tensors in enumerate(filter(None, tensors_by_layer)):
        for name, tensor in tensors.items():
            if tensor.ndim:
                row_count = len(tensor) // count
                tensor_slice = TensorSlice(
                    tensor, slice(index * row_count, (index + 1) * row_count)
                )
                slices[TensorRole(cell_id, location, layer, name)] = tensor_slice
    return slices


def get_supernet_slices(supernet: Supernet) -> TensorSlices:
    """Return the slices of the supernet's stem, and of every live op on every edge."""
    slices = get_module_slices(supernet.blocks[0], None, "stem")
    for plan, cell in zip(supernet.layout.cells, supernet.mixed_cells, strict=True):
        slices |= get_adapter_slices(cell, plan.id)
        for op, edges, route_module in (route for routes in cell.routes for route in routes):
            for index, edge in enumerate(edges):
                index_and_count = (
                    (index, len(edges)) if isinstance(route_module, BatchedConv) else (0, 1)
                )
                module = (
                    route_module[index] if isinstance(route_module, BatchedReduce) else route_module
                )
                slices |= get_module_slices(
                    module, plan.id, (*cell.edges[edge], OPS[op]), *index_and_count
                )
    return slices


def get_derived_network_slices(blocks: Sequence[nn.Module]) -> TensorSlices:
    """Return the slices of a derived network, whose `blocks` are its stem and cells."""
    slices = get_module_slices(blocks[0], None, "stem")
    for cell_id, cell in enumerate(blocks[1:]):
        assert isinstance(cell, Cell)
        slices |= get_adapter_slices(cell, cell_id)
        for index, module in cell.ops.items():
            op, source = cell.plan.edges[int(index)]
            node = INPUT_STATES + int(index) // EDGES_PER_NODE
            slices |= get_module_slices(module, cell_id, (node, source, op))
    return slices


def get_adapter_slices(cell: nn.Module, cell_id: int) -> TensorSlices:
    """Return the slices of the layers that adapt the cell's two inputs."""
    earlier, previous = (
        get_module_slices(cell.get_submodule(name), cell_id, name)
        for name in ("earlier", "previous")
    )
    return earlier | previous


def match_tensor_slices(
    sources: TensorSlices, targets: TensorSlices, parents: dict[int, int]
) -> Iterator[tuple[TensorSlice, TensorSlice]]:
    """Yield the pairs of a source slice and a target slice that have the same role.

    `parents` maps the ID of an inserted cell to the ID of the cell that it copies. Both adapters
    of an inserted cell copy the parent's second adapter.
    """
    for role, target in targets.items():
        if role.cell_id in parents:
            location = "previous" if role.location == "earlier" else role.location
            role = role._replace(cell_id=parents[role.cell_id], location=location)
        if role in sources:
            yield sources[role], target


@torch.no_grad()
def copy_tensor_slices(
    pairs: Sequence[tuple[TensorSlice, TensorSlice]],
    get_state: Callable[[Tensor], Tensor] = lambda tensor: tensor,
) -> None:
    """Copy each pair's source slice to its target slice.

    `get_state` maps a tensor to the tensor that is copied, such as its momentum buffer.
    """
    for source, target in pairs:
        get_state(target.tensor)[target.rows] = get_state(source.tensor)[source.rows]
