"""The optimizer of the DARTS papers: SGD with momentum and gradient clipping."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

_MAX_GRADIENT_NORM = 5.0


def create_clipped_sgd(weights: Sequence[Tensor], weight_decay: float = 3e-4) -> torch.optim.SGD:
    """Return a fused SGD optimizer that clips gradients. Its learning rate starts at 0."""
    lr = torch.zeros((), device=weights[0].device)  # a tensor, so that a CUDA graph sees updates
    sgd = torch.optim.SGD(weights, lr, momentum=0.9, weight_decay=weight_decay, fused=True)
    # Allocated now, so that another optimizer's momentum can be copied in before the first step.
    for weight in weights:
        sgd.state[weight]["momentum_buffer"] = torch.zeros_like(weight)
    sgd.register_step_pre_hook(clip_gradients)
    return sgd


def clip_gradients(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    """Clip the total gradient norm, as a step pre-hook, without synchronizing with the GPU.

    Parameters without a gradient are skipped.
    """
    grads = [
        parameter.grad
        for group in optimizer.param_groups
        for parameter in group["params"]
        if parameter.grad is not None
    ]
    if not grads:
        return
    norm = torch.stack(torch._foreach_norm(grads)).norm()
    loss_scale = getattr(optimizer, "grad_scale", None)  # GradScaler sets it during a step
    max_norm = _MAX_GRADIENT_NORM * (1 if loss_scale is None else loss_scale)
    torch._foreach_mul_(grads, (max_norm / (norm + 1e-6)).clamp(max=1))
