"""Re-estimating batch norm's running statistics, for new or inherited weights."""

import numpy as np
import torch
from torch import nn

from edgenas.data.loader import BatchLoader, to_network_input
from edgenas.data.pixels import Examples

_MAX_BATCH_SIZE = 64
_NEGLIGIBLE_FRACTION = 1e-3


def has_batch_norm_converged(network: nn.Module, step_count: int) -> bool:
    """Return whether `step_count` updates make the initial running statistics negligible."""
    return all(
        (1 - (norm.momentum or 0)) ** step_count < _NEGLIGIBLE_FRACTION
        for norm in _list_batch_norms(network)
    )


@torch.no_grad()
def recalibrate_batch_norm(
    network: nn.Module,
    examples: Examples,
    loader: BatchLoader,
    batch_size: int,
    image_count: int = 256,
) -> np.ndarray:
    """Set the running statistics to their means over `image_count` images.

    Returns the images' indices. Every network gets the same images, so that scores compare.
    """
    indices = np.random.default_rng(0).permutation(len(examples))[:image_count]
    batch_size = max(min(batch_size, _MAX_BATCH_SIZE, len(indices)), 2)
    batches = np.array_split(indices, max(len(indices) // batch_size, 1))
    original_momenta = {norm: norm.momentum for norm in _list_batch_norms(network)}
    try:
        for batch_count, batch_indices in enumerate(batches, 1):
            for norm in original_momenta:
                norm.momentum = 1 / batch_count  # a cumulative average
            network.train()(to_network_input(loader.load_pixels(examples, batch_indices)))
    finally:
        for norm, momentum in original_momenta.items():
            norm.momentum = momentum
    return indices


def _list_batch_norms(network: nn.Module) -> list[nn.BatchNorm2d]:
    return [module for module in network.modules() if isinstance(module, nn.BatchNorm2d)]
