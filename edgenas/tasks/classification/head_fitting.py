"""Initializing the head on pretrained features by ridge regression, which saves about an epoch."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from edgenas.data.loader import BatchLoader
from edgenas.data.pixels import Examples
from edgenas.training.batch_norm import recalibrate_batch_norm
from edgenas.training.model import Network

_IMAGE_COUNT = 512
_RIDGE_PENALTY = 1.5  # relative to the mean squared norm of an image's features
_LOGIT_SCALE = 6.0
# Relative to the mean. It stops a channel that is almost constant from being amplified.
_STD_FLOOR = 0.3


@torch.no_grad()
def fit_head(network: Network, examples: Examples, loader: BatchLoader, batch_size: int) -> None:
    """Recalibrate batch norm, and regress the head's linear layer on one-hot labels."""
    linear, batches = network.head[-1], list[Tensor]()  # type: ignore[index]
    assert isinstance(linear, nn.Linear)
    with linear.register_forward_pre_hook(lambda _, inputs: batches.append(inputs[0].cpu())):
        indices = recalibrate_batch_norm(network, examples, loader, batch_size, _IMAGE_COUNT)
    features = torch.cat(batches).double()
    targets = functional.one_hot(torch.from_numpy(examples.labels[indices]), linear.out_features)
    targets = _LOGIT_SCALE * targets.double()
    mean, std = features.mean(dim=0), features.std(dim=0)
    std += _STD_FLOOR * std.mean() + 1e-9
    features = (features - mean) / std
    gram = features @ features.T
    gram.diagonal().add_(_RIDGE_PENALTY * gram.diagonal().mean() + 1e-9)
    weight = torch.linalg.solve_ex(gram, targets - targets.mean(dim=0))[0].T @ features / std
    linear.weight.copy_(weight)
    linear.bias.copy_(targets.mean(dim=0) - weight @ mean)
