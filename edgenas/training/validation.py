"""The parts of a validation that all tasks share."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from edgenas.core.evaluation import Evaluator, MetricSpec
from edgenas.core.records import JsonObject
from edgenas.data.augmentation import mirror_images, zoom_images
from edgenas.data.loader import BatchLoader
from edgenas.data.pixels import Examples


class ValidationTransform(NamedTuple):
    """A deterministic form of an augmentation, to test whether it preserves the targets."""

    mirror: bool = False
    zoom: float = 0.0
    """The fraction of each side that a center crop removes before it is stretched back."""

    def apply(self, pixels: Tensor) -> Tensor:
        """Return the transformed uint8 NHWC `pixels`."""
        if self.zoom:
            pixels = zoom_images(pixels, self.zoom)
        return mirror_images(pixels) if self.mirror else pixels


class ValidationResult(NamedTuple):
    """A model's predictions, loss and primary metric on validation examples."""

    evaluator: Evaluator
    metric: MetricSpec
    metric_value: float
    loss: float
    train_weighted_loss: float
    """The loss with the images weighted as in training, to compare with the training loss."""

    @property
    def metric_fields(self) -> JsonObject:
        """The task's fields of an `epoch` event."""
        return {self.metric.validation_key: self.metric_value}


@contextmanager
def use_eval_mode(model: nn.Module) -> Iterator[None]:
    """Put `model` in evaluation mode and disable gradients, until the block ends."""
    was_training = model.training
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        model.train(was_training)


def iterate_batches(
    examples: Examples,
    loader: BatchLoader,
    batch_size: int,
    transform: ValidationTransform | None = None,
) -> Iterator[tuple[np.ndarray, Tensor]]:
    """Yield the indices and NHWC pixels of all `examples` in order, in near-equal batches."""
    batch_count = math.ceil(len(examples) / batch_size)
    for indices in np.array_split(np.arange(len(examples)), batch_count):
        pixels = loader.load_pixels(examples, indices)
        yield indices, transform.apply(pixels) if transform else pixels
