"""Knowledge distillation from a teacher's outputs, which are computed once per training image."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from edgenas.data.loader import BatchLoader, to_network_input
from edgenas.data.pixels import Examples
from edgenas.training.model import Network
from edgenas.training.validation import iterate_batches, use_eval_mode

_TEMPERATURE = 2.0
_TEACHER_WEIGHT = 0.7
# So that the soft targets' memory does not grow with the class count.
_MAX_CLASSES = 16


class SoftTargets(NamedTuple):
    """For each image, the teacher's top classes and their probabilities at the temperature."""

    classes: np.ndarray
    probabilities: np.ndarray


def compute_soft_targets(
    teacher: Network, examples: Examples, loader: BatchLoader, batch_size: int
) -> SoftTargets:
    """Run `teacher` on the unaugmented `examples`."""
    classes, probabilities = [], []
    with use_eval_mode(teacher):
        for _, pixels in iterate_batches(examples, loader, batch_size):
            logits = teacher(to_network_input(pixels))
            top_logits, top_classes = logits.topk(min(_MAX_CLASSES, logits.shape[1]))
            classes.append(top_classes.int())
            probabilities.append((top_logits / _TEMPERATURE).softmax(dim=1))
    return SoftTargets(torch.cat(classes).cpu().numpy(), torch.cat(probabilities).cpu().numpy())


def compute_distillation_loss(
    losses: Tensor, logits: Tensor, classes: Tensor, probabilities: Tensor
) -> Tensor:
    """Return each image's label loss in `losses`, blended with its loss on the soft targets."""
    log_probabilities = (logits.float() / _TEMPERATURE).log_softmax(dim=1).gather(1, classes.long())
    soft_losses = -(_TEMPERATURE**2) * (probabilities * log_probabilities).sum(dim=1)
    return losses.lerp(soft_losses, _TEACHER_WEIGHT)
