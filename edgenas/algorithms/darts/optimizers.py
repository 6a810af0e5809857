"""The optimizers of a supernet's mixing weights. Neither synchronizes with the GPU."""

import math

import torch
from torch import Tensor

from edgenas.spaces.darts.layout import OPS
from edgenas.training.optimizers.sgd import clip_gradients

REWARD_BOUND = 1.0


def create_architecture_adam(logits: Tensor, lr: float, clips_gradients: bool) -> torch.optim.Adam:
    """Return Adam with the DARTS paper's settings."""
    adam = torch.optim.Adam([logits], lr, betas=(0.5, 0.999), weight_decay=1e-3, fused=True)
    if clips_gradients:
        adam.register_step_pre_hook(clip_gradients)
    return adam


def compute_exponentiated_lr(update_count: int) -> float:
    """Return the learning rate that minimizes XNAS's regret bound over `update_count` updates."""
    return math.sqrt(2 * math.log(len(OPS)) / update_count) / REWARD_BOUND


class ExponentiatedGradient(torch.optim.Optimizer):
    """XNAS's update, applied to the log mixing weights. An op's reward is its negated gradient.

    XNAS updates after each image. One update per batch moves equally far in total, if the
    learning rate counts batches and the mean reward is scaled by the square root of `batch_size`.
    """

    _step_supports_amp_scaling = True

    def __init__(self, logits: Tensor, batch_size: int) -> None:
        super().__init__([logits], {"lr": torch.zeros((), device=logits.device)})
        self._reward_scale = math.sqrt(batch_size)

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        (logits,) = group["params"]
        rewards = -self._reward_scale * logits.grad
        if hasattr(self, "found_inf"):  # a step whose gradient overflowed must change nothing
            rewards = torch.where(self.found_inf == 0, rewards / self.grad_scale, 0)  # type: ignore[attr-defined]
        logits += group["lr"] * rewards.clamp(-REWARD_BOUND, REWARD_BOUND)
