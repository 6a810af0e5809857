"""What a model should predict for each image of a split."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Targets:
    labels: np.ndarray
    """Each image's int64 index into `Dataset.classes`. The splits are stratified by it."""
    annotations: Sequence[Any] = ()
    """Each image's JSON value in the task's own form, or empty if the labels are the targets.
    Coordinates are in the pixels of the upright original image."""

    def __len__(self) -> int:
        return len(self.labels)

    def select(self, indices: np.ndarray) -> "Targets":
        """Return the targets at the integer `indices`."""
        annotations = [self.annotations[index] for index in indices] if self.annotations else ()
        return Targets(self.labels[indices], annotations)
