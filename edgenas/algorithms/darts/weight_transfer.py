"""Saving a supernet's weights in a form from which any of its subnets can be initialized."""

import safetensors.torch
import torch

from edgenas.spaces.darts import inheritance
from edgenas.spaces.darts.inheritance import TensorRole, TensorSlices
from edgenas.spaces.darts.supernet import Supernet
from edgenas.training.model import Network, dump_tensors


def collect_network_slices(network: Network) -> TensorSlices:
    """Return a supernet's or a subnet's tensor slices by role. A subnet's cell IDs are indices."""
    features = network.features
    slices = inheritance.get_module_slices(network.normalise, None, "normalise")
    slices |= inheritance.get_module_slices(network.head, None, "head")
    if isinstance(features, Supernet):
        return slices | inheritance.get_supernet_slices(features)
    return slices | inheritance.get_derived_network_slices(features.blocks)


def serialize_supernet_weights(supernet: Network) -> bytes:
    """Return a safetensors file with a tensor for each role, with cells identified by index."""
    assert isinstance(supernet.features, Supernet)
    cell_indices: dict[int | None, int] = {
        plan.id: index for index, plan in enumerate(supernet.features.layout.cells)
    }
    tensors = {}
    for role, (tensor, rows) in collect_network_slices(supernet).items():
        key = _format_key(role._replace(cell_id=cell_indices.get(role.cell_id)))
        tensors[key] = tensor[rows].detach().clone()
    return dump_tensors(tensors)


@torch.no_grad()
def load_inherited_weights(subnet: Network, supernet_weights: bytes) -> None:
    """Load a file from `serialize_supernet_weights` into `subnet`.

    Tensors that the supernet lacks, such as batch norm's scales, are left unchanged.
    """
    tensors = safetensors.torch.load(supernet_weights)
    for role, (tensor, rows) in collect_network_slices(subnet).items():
        if (key := _format_key(role)) in tensors:
            tensor[rows] = tensors[key]


def _format_key(role: TensorRole) -> str:
    cell = "outer" if role.cell_id is None else role.cell_id
    location = (
        role.location if isinstance(role.location, str) else "-".join(map(str, role.location))
    )
    return f"{cell}.{location}.{role.layer_index}.{role.name}"
