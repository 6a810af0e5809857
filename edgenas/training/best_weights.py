"""Retaining the weights of a training's best validation."""

import copy
import math

import torch
from torch import Tensor, nn

from edgenas.training.validation import ValidationResult


class BestWeights(nn.Module):
    """A model and a copy of its best weights so far.

    The attribute names `now`, `best` and `merit` are tensor names in stored checkpoints.
    """

    merit: Tensor
    """The best validation's primary metric and negated loss. The loss breaks ties."""

    def __init__(self, model: nn.Module) -> None:
        """The copy stays on the device that `model` is on now."""
        super().__init__()
        self.now, self.best = model, copy.deepcopy(model)
        self.register_buffer("merit", torch.full((2,), -math.inf, dtype=torch.float64))
        self.is_latest_best = True

    def update(self, validation: ValidationResult) -> None:
        """Copy the model's weights if `validation` is at least as good as the best so far."""
        merit = [validation.metric_value, -validation.loss]
        self.is_latest_best = merit >= self.merit.tolist()
        if self.is_latest_best:
            self.best.load_state_dict(self.now.state_dict())
            self.merit.copy_(torch.tensor(merit, dtype=self.merit.dtype))

    def restore(self) -> None:
        """Load the best weights into the model."""
        self.now.load_state_dict(self.best.state_dict())
