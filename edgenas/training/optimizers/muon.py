"""Muon (Jordan et al., 2024) for convolutions that are followed by batch norm.

Muon orthogonalizes each update, so all singular directions move at the same rate. On short
schedules, that gains several points of accuracy over SGD.
"""

from typing import Any

import torch
from torch import Tensor

from edgenas.core.records import Amp

# The coefficients of the published quintic, which moves every singular value towards 1.
_LINEAR, _CUBIC, _QUINTIC = 3.4445, -4.7750, 2.0315
_ITERATION_COUNT = 3
_MIN_NORM = 1e-12


class Muon(torch.optim.Optimizer):
    """Updates 4-D convolution weights, without synchronizing with the GPU."""

    # GradScaler then sets `grad_scale` and `found_inf` during a step, instead of synchronizing.
    _step_supports_amp_scaling = True

    def __init__(
        self, groups: list[dict[str, Any]], momentum: float, amp: Amp, preserve_scale: bool = False
    ) -> None:
        """Each of `groups` has `params` and a tensor `lr`.

        By default, each step rescales a weight to the norm sqrt(filter count). Pretrained weights
        need `preserve_scale`, which instead makes `lr` a fraction of each weight's own norm; an
        all-zero weight then stays zero.
        """
        super().__init__(groups, {"momentum": momentum})
        self._dtype = torch.bfloat16 if amp == "bf16" else torch.float32
        self._preserve_scale = preserve_scale

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a group. Raises ValueError if one of its weights is not 4-D."""
        super().add_param_group(param_group)
        for index, weight in enumerate(param_group["params"]):
            if weight.ndim != 4:
                self.param_groups.pop()
                raise ValueError(
                    f"Muon requires 4-D convolution weights, but params[{index}] of group "
                    f"{len(self.param_groups)} has shape {tuple(weight.shape)}. "
                    "Use another optimizer, such as AdamW, for that parameter."
                )

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        """Update each weight that has a gradient."""
        for group in self.param_groups:
            if weights := [weight for weight in group["params"] if weight.grad is not None]:
                self._update_group(weights, group["lr"], group["momentum"])

    def _update_group(self, weights: list[Tensor], lr: Tensor, momentum: float) -> None:
        for weight in weights:
            if not self.state[weight]:
                self.state[weight]["velocity"] = torch.zeros_like(weight)
        velocities = [self.state[weight]["velocity"] for weight in weights]
        grads: list[Any] = [weight.grad for weight in weights]
        decay: Tensor | float = momentum
        if hasattr(self, "found_inf"):  # after an overflow, apply no gradient and keep the velocity
            is_finite = self.found_inf == 0
            scale = self.grad_scale  # type: ignore[attr-defined]
            grads = [torch.where(is_finite, grad / scale, 0) for grad in grads]
            lr, decay = lr * is_finite, torch.where(is_finite, momentum, 1.0)
        # As in torch's own optimizers, each of these launches one kernel for all the weights.
        torch._foreach_mul_(velocities, decay)
        torch._foreach_add_(velocities, grads)
        torch._foreach_add_(grads, velocities, alpha=momentum)
        norms = torch._foreach_norm(weights)
        if not self._preserve_scale:  # rescaling divides by the norm, which may be 0
            torch._foreach_clamp_min_(norms, _MIN_NORM)
        for weight, nesterov_grad, norm in zip(weights, grads, norms, strict=True):
            self._update_weight(weight, nesterov_grad, norm, lr)

    def _update_weight(self, weight: Tensor, grad: Tensor, norm: Tensor, lr: Tensor) -> None:
        # In channels-last layout, this reshape does not copy.
        rows = grad.permute(0, 2, 3, 1).reshape(len(weight), -1)
        if weight.shape[1] == 1:  # depthwise filters share no input, so they are independent
            update = torch.nn.functional.normalize(rows, dim=1)
        else:
            update = orthogonalize(rows.to(self._dtype))
        if self._preserve_scale:
            lr = lr * norm / min(rows.shape) ** 0.5
        else:  # batch norm cancels the weight's scale, and a fixed norm replaces weight decay
            weight.mul_(len(weight) ** 0.5 / norm)
        filters = weight.permute(0, 2, 3, 1)
        filters.addcmul_(update.reshape(filters.shape).float(), lr, value=-1)


def orthogonalize(matrix: Tensor) -> Tensor:
    """Return `matrix` with its singular values near 1, by Newton-Schulz iteration."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalize(matrix.T).T
    x = matrix / (matrix.norm() + _MIN_NORM)
    for _ in range(_ITERATION_COUNT):
        gram = x @ x.T
        polynomial = torch.addmm(gram, gram, gram, beta=_CUBIC, alpha=_QUINTIC)
        x = torch.addmm(x, polynomial, x, beta=_LINEAR)
    return x
