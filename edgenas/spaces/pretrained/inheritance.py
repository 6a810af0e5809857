"""Initializes a sub-network from its backbone's weights, fitted to the user's images.

A pruned block retains its most important and least redundant channels. Its last convolution is
then refitted by least squares, so that the remaining channels approximate the removed ones.
"""

from collections.abc import Iterable, Sequence

import torch
from scipy.linalg import lapack
from torch import Tensor, nn

from edgenas.core.errors import EdgenasError
from edgenas.spaces.base import FeatureExtractor
from edgenas.spaces.pretrained.layers import Block

# The ridge penalty, as a fraction of a channel's typical variance. With few images, it keeps the
# fit near the original weights.
_RIDGE = 0.03
_MAX_ROWS_PER_BATCH = 2048


@torch.no_grad()
def inherit_backbone_weights(
    subnet: FeatureExtractor, backbone: FeatureExtractor, batches: Sequence[Tensor]
) -> None:
    """Copy the weights of `backbone` to `subnet`, and refit the changed blocks on `batches`.

    `batches` are normalized images. `backbone` must be in eval mode, and `subnet` is left in it.
    """
    blocks = {
        block.plan.origin: block for block in subnet.eval().modules() if isinstance(block, Block)
    }
    sources = [block for block in backbone.modules() if isinstance(block, Block)]
    if max(blocks) >= len(sources):
        raise _create_mismatch_error(max(blocks))
    changed = [origin for origin, block in blocks.items() if block.plan != sources[origin].plan]
    backbone_activations = subnet_activations = batches
    for origin, source in enumerate(sources):
        block = blocks.get(origin)
        try:
            if block is not None and origin in changed and source.plan.find_prunable_span():
                _refit_block(block, source, subnet_activations, backbone_activations)
            elif block is not None:
                block.load_state_dict(source.state_dict())
        except (RuntimeError, IndexError, TypeError, ValueError) as error:
            raise _create_mismatch_error(origin) from error
        if origin < max(changed, default=0):
            backbone_activations = [source(batch) for batch in backbone_activations]
            if block is not None:
                subnet_activations = [block(batch) for batch in subnet_activations]


def _create_mismatch_error(origin: int) -> EdgenasError:
    return EdgenasError(
        f"The network's block with origin={origin} does not match any block of its backbone. "
        'Check "backbone" in the genotype file.'
    )


def _refit_block(
    block: Block,
    source: Block,
    subnet_activations: Sequence[Tensor],
    backbone_activations: Sequence[Tensor],
) -> None:
    span, source_span = block.plan.find_prunable_span(), source.plan.find_prunable_span()
    if span is None or source_span is None:
        raise _create_mismatch_error(block.plan.origin)
    first, last = span
    conv, norm, *_ = block.body[last].children()
    source_conv, source_norm, *_ = source.body[source_span[1]].children()
    assert isinstance(conv, nn.Conv2d) and isinstance(source_conv, nn.Conv2d)
    assert isinstance(norm.running_mean, Tensor) and isinstance(source_norm, nn.BatchNorm2d)
    assert source_norm.running_var is not None

    targets = _sample_pixel_rows(map(source.body[: source_span[1]], backbone_activations))
    scale = source_norm.weight * (source_norm.running_var + source_norm.eps).rsqrt()
    importance = (
        (source_conv.weight * scale[:, None, None, None]).square().sum(dim=(0, 2, 3)).sqrt()
    )
    channel_indices = _select_channels(targets * importance, conv.in_channels)

    if block.shortcut is not None and source.shortcut is not None:
        block.shortcut.load_state_dict(source.shortcut.state_dict())
    has_gates = len(block.body) == len(source.body)
    layers = zip(source.body, source.plan.body, strict=True)
    sources = [layer for layer, plan in layers if has_gates or plan.kind != "gate"]
    for index, (layer, source_layer) in enumerate(zip(block.body, sources, strict=True)):
        _copy_layer(layer, source_layer, channel_indices if first <= index <= last else None)

    matrix, offset = _fit_linear_map(
        _sample_pixel_rows(map(block.body[:last], subnet_activations)), targets, channel_indices
    )
    conv.weight.copy_(torch.einsum("kc,ochw->okhw", matrix, source_conv.weight))
    norm.running_mean.sub_(source_conv.weight.sum(dim=(2, 3)) @ offset)


def _fit_linear_map(
    inputs: Tensor, targets: Tensor, channel_indices: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the matrix and offset of the ridge regression from `inputs` to `targets`.

    The columns of `inputs` correspond to the `channel_indices` columns of `targets`.
    """
    input_mean, target_mean = inputs.mean(dim=0), targets.mean(dim=0)
    inputs, targets = inputs - input_mean, targets - target_mean
    # The prior maps each channel to itself, scaled by the attenuation of any removed gate.
    scales = (targets.norm(dim=0)[channel_indices] / (inputs.norm(dim=0) + 1e-9)).clamp(max=1)
    prior = torch.eye(targets.shape[1])[channel_indices] * scales[:, None]
    gram = (inputs.T @ inputs).double()
    residual = inputs.T @ targets - gram @ prior.double()
    gram += torch.diag(_RIDGE * (gram.diagonal() + gram.diagonal().mean()) + 1e-9)
    matrix = prior + torch.linalg.solve(gram, residual).float()
    return matrix, target_mean - input_mean @ matrix


def _sample_pixel_rows(maps: Iterable[Tensor]) -> Tensor:
    """Return one row of channel values for each pixel of an evenly spaced sample."""
    pixels = (batch.permute(0, 2, 3, 1).flatten(0, 2) for batch in maps)
    # An odd step visits every column of an even width.
    return torch.cat([rows[:: len(rows) // _MAX_ROWS_PER_BATCH | 1].clone() for rows in pixels])


def _select_channels(rows: Tensor, count: int) -> Tensor:
    """Return the sorted indices of the `count` most informative columns of `rows`.

    Each step of pivoted Cholesky selects the column with the most residual variance.
    """
    covariance = rows.T.cov().double().numpy()
    order = lapack.dpstrf(covariance)[1] - 1
    return torch.from_numpy(order[:count]).long().sort().values


def _copy_layer(layer: nn.Module, source: nn.Module, channel_indices: Tensor | None) -> None:
    """Copy `source` to `layer`, selecting `channel_indices` along each axis that is pruned."""
    pairs = zip(layer.state_dict().values(), source.state_dict().values(), strict=True)
    for tensor, values in pairs:
        for axis in range(tensor.ndim):
            if channel_indices is not None and tensor.shape[axis] != values.shape[axis]:
                values = values.index_select(axis, channel_indices)
        tensor.copy_(values)
