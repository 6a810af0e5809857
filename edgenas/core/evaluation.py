"""How a task scores predictions, in validation, in export checks and in evaluation."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from edgenas.core.records import JsonObject, Score


class MetricSpec(NamedTuple):
    """The name and format of a task's primary metric."""

    key: str
    """Events and reports store the validation value as `val_KEY`."""
    label: str
    """As it appears inside a sentence."""
    max_value: float = 1.0
    """The value of a perfect model."""
    number_format: str = ".1%"

    @property
    def validation_key(self) -> str:
        return f"val_{self.key}"

    def convert_error(self, error: float) -> float:
        """Return the metric's value for a `Score.error`."""
        return self.max_value * (1 - error)

    def format_error(self, error: float) -> str:
        """Return the metric's value for a `Score.error`, as text."""
        return format(self.convert_error(error), self.number_format)


class Evaluator(ABC):
    """Accumulates one model's predictions for the targets that it was created with."""

    @abstractmethod
    def update(self, indices: np.ndarray, predictions: Sequence[Any]) -> None:
        """Add the predictions, as the task's Predictor returns them, for the targets at `indices`.

        Unreadable images are never added, and do not count.
        """

    @abstractmethod
    def compute_error(self) -> float:
        """Return 1 minus the primary metric as a fraction."""

    @abstractmethod
    def compute_score(self, loss: float, epochs: float) -> Score:
        """Return the error with its standard error and the ranking key."""

    @abstractmethod
    def get_details(self) -> JsonObject:
        """Return the task's fields of the `trained` event."""

    @abstractmethod
    def find_regression(self, baseline: Any) -> str | None:
        """Compare with `baseline`, an evaluator of the same type on the same images.

        Returns None unless the metric is lower by more than the task's limit and beyond chance.
        Otherwise returns the values and limits, in a form that follows "reduces the validation".
        """
