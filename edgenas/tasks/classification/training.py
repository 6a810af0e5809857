"""A classifier's loss, batches and validation."""

import math
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from edgenas.data.augmentation import AugmentationParams, augment_images
from edgenas.data.loader import BatchLoader, to_network_input
from edgenas.data.pixels import Examples, compute_class_weights
from edgenas.tasks.classification.distillation import (
    SoftTargets,
    compute_distillation_loss,
    compute_soft_targets,
)
from edgenas.tasks.classification.evaluator import ClassificationEvaluator
from edgenas.tasks.classification.head_fitting import fit_head
from edgenas.tasks.classification.spec import ClassificationSpec
from edgenas.training.model import Network
from edgenas.training.module import DEFAULT_LABEL_SMOOTHING, TrainingSetup
from edgenas.training.network_module import NetworkModule
from edgenas.training.step.footprint import Workload
from edgenas.training.validation import (
    ValidationResult,
    ValidationTransform,
    iterate_batches,
    use_eval_mode,
)

_MAX_SAMPLE_SIDE = 64


class ClassificationModule(NetworkModule):
    """Trains a Network with class-weighted cross-entropy, and with any teacher's soft targets."""

    can_test_transforms = True

    def __init__(self, network: Network, setup: TrainingSetup) -> None:
        super().__init__(network, setup)
        self._label_smoothing = setup.label_smoothing
        self.workload = create_workload(network, setup.label_smoothing)
        labels = self.train_examples.labels
        weights = compute_class_weights(labels, self.recipe.class_weight_exponent)
        self._per_image_arrays = [weights.astype(np.float32), *setup.soft_targets]

    def prepare_model(self, loader: BatchLoader, batch_size: int) -> None:
        if not any(parameter.any() for parameter in self.network.head.parameters()):
            fit_head(self.network, self.train_examples, loader, batch_size)

    def load_batch(
        self,
        indices: np.ndarray,
        augmentation_params: AugmentationParams,
        rng: np.random.Generator,
        loader: BatchLoader,
    ) -> tuple[Tensor, ...]:
        arrays = (
            self.train_examples.labels[indices],
            augmentation_params.indices,
            *(array[indices] for array in self._per_image_arrays),
        )
        return loader.load_pixels(self.train_examples, indices), *map(loader.send, arrays)

    def validate(
        self,
        examples: Examples,
        loader: BatchLoader,
        batch_size: int,
        transform: ValidationTransform | None = None,
    ) -> ValidationResult:
        """Evaluate in float32, as exported. The loss and the error weight each class equally."""
        labels, batch_losses, batch_predictions = examples.labels, [], []
        with use_eval_mode(self.network):
            for indices, pixels in iterate_batches(examples, loader, batch_size, transform):
                logits = self.network(to_network_input(pixels))
                batch_labels = loader.send(labels[indices])
                batch_losses.append(_compute_losses(logits, batch_labels, self._label_smoothing))
                batch_predictions.append(logits.argmax(dim=1))
        evaluator = ClassificationEvaluator(examples.targets)
        evaluator.add_labels(np.arange(len(examples)), torch.cat(batch_predictions).cpu().numpy())
        losses = torch.cat(batch_losses).cpu().numpy()

        def compute_mean_loss(class_weight_exponent: float) -> float:
            return float(np.mean(losses * compute_class_weights(labels, class_weight_exponent)))

        return ValidationResult(
            evaluator=evaluator,
            metric=ClassificationSpec.primary_metric,
            metric_value=1 - evaluator.compute_error(),
            loss=compute_mean_loss(1),
            train_weighted_loss=compute_mean_loss(self.recipe.class_weight_exponent),
        )

    def is_target_preserving(
        self, baseline: ValidationResult, transformed: ValidationResult
    ) -> bool:
        assert isinstance(baseline.evaluator, ClassificationEvaluator)
        assert isinstance(transformed.evaluator, ClassificationEvaluator)
        return transformed.evaluator.is_label_preserving(baseline.evaluator)

    def compute_soft_targets(self, loader: BatchLoader, batch_size: int) -> SoftTargets:
        return compute_soft_targets(self.network, self.train_examples, loader, batch_size)


def create_workload(network: Network, label_smoothing: float = DEFAULT_LABEL_SMOOTHING) -> Workload:
    """Return the loss function of `network`, with a small sample batch to measure its memory."""
    max_side = (
        _MAX_SAMPLE_SIDE if network.features.supports_any_input_size else max(network.input_size)
    )
    height, width = (min(side, max_side) for side in network.input_size)
    sample = (
        torch.zeros((2, height, width, 3), dtype=torch.uint8),
        torch.zeros(2, dtype=torch.int64),
        torch.zeros((2, 1, height + width), dtype=torch.int64),
    )
    area_fraction = height * width / math.prod(network.input_size)
    compute_loss = partial(_compute_training_loss, network, label_smoothing)
    return Workload(network, network.features.blocks, compute_loss, sample, area_fraction)


def _compute_training_loss(
    network: Network,
    label_smoothing: float,
    pixels: Tensor,
    labels: Tensor,
    augmentation_indices: Tensor,
    image_weights: Tensor | int = 1,
    *soft_targets: Tensor,
) -> Tensor:
    images = to_network_input(augment_images(pixels, augmentation_indices))
    (_, logits), *auxiliary_outputs = network.compute_weighted_outputs(images)
    losses = objectives = _compute_losses(logits, labels, label_smoothing)
    if soft_targets:
        objectives = compute_distillation_loss(losses, logits, *soft_targets)
    for weight, auxiliary_logits in auxiliary_outputs:
        auxiliary_losses = _compute_losses(auxiliary_logits, labels, label_smoothing)
        objectives = objectives + weight * auxiliary_losses
    # The value is the plain loss, which compares with validation's. The gradient has all terms.
    return ((losses.detach() + (objectives - objectives.detach())) * image_weights).mean()


def _compute_losses(logits: Tensor, labels: Tensor, label_smoothing: float) -> Tensor:
    return functional.cross_entropy(
        logits, labels, reduction="none", label_smoothing=label_smoothing
    )
