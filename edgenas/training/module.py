"""The task-specific part of a training. The Trainer and the StepRunner do the rest."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from torch import Tensor
from torch.optim import Optimizer

from edgenas.core.records import Amp, Architecture, JsonObject, PaperRecipe
from edgenas.data.augmentation import AugmentationParams
from edgenas.data.loader import BatchLoader
from edgenas.data.pixels import Examples
from edgenas.device.guard import MemoryGuard
from edgenas.training.recipes import Recipe
from edgenas.training.step.footprint import Workload
from edgenas.training.validation import ValidationResult, ValidationTransform

DEFAULT_LABEL_SMOOTHING = 0.1


@dataclass(frozen=True)
class TrainingSetup:
    """The inputs from which a task creates a TrainingModule."""

    architecture: Architecture
    """Empty for a supernet."""
    train_examples: Examples
    val_examples: Examples
    device: str
    guard: MemoryGuard
    """The guard of `device`'s memory."""
    paper: PaperRecipe | None = None
    weight_source: Literal["model", "supernet", "backbone"] | None = None
    """The source of the model's initial weights. None if the recipe initialized them."""
    soft_targets: Sequence[np.ndarray] = ()
    """The result of a teacher's `compute_soft_targets`."""
    on_progress: Callable[[float], None] = lambda fraction: None
    """For slow preparation, such as caching features."""

    @property
    def label_smoothing(self) -> float:
        return self.paper.label_smoothing if self.paper else DEFAULT_LABEL_SMOOTHING


class TrainingModule(ABC):
    """A model with its examples, loss, optimizers and validation.

    A method that takes a loader is called again if it runs out of memory.
    """

    train_examples: Examples
    val_examples: Examples
    recipe: Recipe
    workload: Workload
    """Its `model` is the module that is trained and checkpointed."""

    restores_best_weights = False
    """Whether training ends with the weights of its best validation, and not the last ones."""
    reflects_borders = True
    """Whether augmentation mirrors the image at its borders, which duplicates objects."""
    can_test_transforms = False
    """Whether `is_target_preserving` is implemented. `Schedule.test_transforms` requires it."""

    @abstractmethod
    def create_optimizers(self, amp: Amp, step_count: float) -> list[Optimizer]:
        """Return optimizers that cover each trainable parameter of `workload.model` once."""

    @abstractmethod
    def load_batch(
        self,
        indices: np.ndarray,
        augmentation_params: AugmentationParams,
        rng: np.random.Generator,
        loader: BatchLoader,
    ) -> tuple[Tensor, ...]:
        """Return the arguments of `workload.loss_fn` for the training examples at `indices`.

        Axis 0 of each tensor is the image, and the shapes are the same in every step.
        """

    @abstractmethod
    def recalibrate_batch_norm(self, loader: BatchLoader, batch_size: int) -> None:
        """Re-estimate the running statistics from the training examples."""

    @abstractmethod
    def validate(
        self,
        examples: Examples,
        loader: BatchLoader,
        batch_size: int,
        transform: ValidationTransform | None = None,
    ) -> ValidationResult:
        """Evaluate the model on `examples`, which are `val_examples` or a subset of them."""

    def prepare_model(self, loader: BatchLoader, batch_size: int) -> None:  # noqa: B027
        """Initialize any weights that depend on the data. Called before step 0, on the device."""

    def update_schedule(self, progress: float, epochs: float) -> None:  # noqa: B027
        """Update scheduled regularization before each step. `progress` is from 0 to 1."""

    def is_target_preserving(
        self, baseline: ValidationResult, transformed: ValidationResult
    ) -> bool:
        """Return whether the transform that gave `transformed` is safe to train with."""
        raise NotImplementedError

    def compute_soft_targets(self, loader: BatchLoader, batch_size: int) -> Sequence[np.ndarray]:
        """Return this model's outputs as a teacher. Axis 0 of each array is the training image.

        Required if the task's spec has `supports_distillation`.
        """
        raise NotImplementedError

    def get_details(self) -> JsonObject:
        """Return the fields of the `trained` event that describe the model."""
        return {}
