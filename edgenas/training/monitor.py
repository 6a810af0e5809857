"""Tracking a training's losses, and adapting its augmentation to the validation results."""

import math
from collections.abc import Callable
from dataclasses import replace

import torch
from pydantic import Field
from torch import Tensor

from edgenas.core.records import EpochReport, Record
from edgenas.data.augmentation import Augmentation
from edgenas.training.recipes import Recipe
from edgenas.training.validation import ValidationResult, ValidationTransform

_MAX_VALIDATIONS = 30
_TRANSFORM_TEST_PROGRESS = 0.15
_MAX_PENDING_LOSSES = 1000
_OVERFITTING_RATIO = 1.1
_MAX_ADAPTATION_PROGRESS = 0.7


class DivergenceError(Exception):
    """A loss is NaN or infinite."""


class MonitorState(Record):
    """The Monitor's part of a checkpoint."""

    augmentation: Augmentation
    loss_sum: float = 0.0
    """The sum of the training losses of the `loss_count` steps since the last validation."""
    loss_count: int = 0
    loss_ratios: list[float] = []  # noqa: RUF012 - pydantic copies it
    """Validation loss over training loss, for each validation since overfitting was detected."""
    validated_progress: float = Field(
        default=0.0, validation_alias="checked_at", serialization_alias="checked_at"
    )
    """The training's progress at the last validation, from 0 to 1."""


class Monitor:
    """Decides when to validate, detects divergence, and selects the augmentation."""

    def __init__(self, recipe: Recipe, tests_transforms: bool, state: MonitorState | None) -> None:
        """With `tests_transforms`, mirroring and zooming are enabled if they preserve targets."""
        initial_augmentation = recipe.augmentations[0]
        self._recipe = recipe
        self._tests_transforms = tests_transforms and not initial_augmentation.mirror
        self._state = state or MonitorState(augmentation=initial_augmentation)
        self._pending_losses: list[Tensor] = []

    @property
    def augmentation(self) -> Augmentation:
        return self._state.augmentation

    def add_loss(self, loss: Tensor) -> None:
        """Record a step's loss. This rarely waits for the device."""
        self._pending_losses.append(loss)
        if len(self._pending_losses) >= _MAX_PENDING_LOSSES:
            self.synchronize_state()

    def synchronize_state(self) -> MonitorState:
        """Read the pending losses from the device, and return the state. Raises DivergenceError."""
        loss_sum = accumulate_losses(self._state.loss_sum, self._pending_losses)
        if not math.isfinite(loss_sum):
            raise DivergenceError
        loss_count = self._state.loss_count + len(self._pending_losses)
        self._pending_losses.clear()
        update = {"loss_sum": loss_sum, "loss_count": loss_count}
        self._state = self._state.model_copy(update=update)
        return self._state

    def is_validation_due(self, progress: float) -> bool:
        interval = 1 / _MAX_VALIDATIONS
        return self._state.validated_progress + interval <= progress < 1 - interval

    def run_validation(
        self,
        validate: Callable[[], ValidationResult],
        is_transform_safe: Callable[[ValidationTransform, ValidationResult], bool],
        epoch: float,
        progress: float,
    ) -> tuple[EpochReport, ValidationResult]:
        """Validate, and update the augmentation. Raises DivergenceError.

        `is_transform_safe` receives a transform and the result without it.
        """
        state, validation = self.synchronize_state(), validate()
        if not math.isfinite(validation.loss):
            raise DivergenceError
        train_loss, augmentation = state.loss_sum / state.loss_count, state.augmentation
        report = EpochReport(
            epoch=epoch,
            train_loss=train_loss,
            val_loss=validation.loss,
            mirror=augmentation.mirror,
            shift=augmentation.shift,
            erase=augmentation.erase,
            zoom=augmentation.zoom,
            **validation.metric_fields,
        )
        loss_ratios = [*state.loss_ratios, validation.train_weighted_loss / train_loss]
        if _is_overfitting(loss_ratios, progress):
            augmentation, loss_ratios = self._recipe.strengthen_augmentation(augmentation), []
        if (
            self._tests_transforms
            and state.validated_progress < _TRANSFORM_TEST_PROGRESS <= progress < 1
        ):
            zoom = self._recipe.zoom
            if zoom and not is_transform_safe(ValidationTransform(zoom=zoom), validation):
                zoom = 0.0
            mirror = is_transform_safe(ValidationTransform(mirror=True), validation)
            augmentation = replace(augmentation, mirror=mirror, zoom=zoom)
        self._state = MonitorState(
            augmentation=augmentation, loss_ratios=loss_ratios, validated_progress=progress
        )
        return report, validation


def accumulate_losses(loss_sum: float, losses: list[Tensor]) -> float:
    """Return `loss_sum` plus the scalar `losses`, with one transfer from the device."""
    # Added in sequence, so that the rounding does not depend on when the losses are read.
    for loss in torch.stack(losses).tolist() if losses else ():
        loss_sum += loss
    return loss_sum


def _is_overfitting(loss_ratios: list[float], progress: float) -> bool:
    """Return whether to strengthen the augmentation, which harms a network that underfits.

    One high validation loss may be noise, and late in a training there is no time to adapt.
    """
    return (
        len(loss_ratios) >= 2
        and min(loss_ratios[-2:]) > _OVERFITTING_RATIO
        and progress < _MAX_ADAPTATION_PROGRESS
    )
