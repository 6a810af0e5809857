"""The interface through which every task's model is run, checked and evaluated."""

from __future__ import annotations

import abc
from typing import Any, Protocol, Sequence

import numpy as np

from ..images import ImageSource, ImageTransform, ResizeMode, preprocess_image


class Prediction(Protocol):
    def to_dict(self) -> dict[str, Any]:
        """Return the fields that `predict --json` prints after `path`."""


class Predictor(abc.ABC):
    """A task's pre- and post-processing, independent of the runtime that executes its graphs."""

    input_size: tuple[int, int]
    resize_mode: ResizeMode = "stretch"
    group_size = 1
    """The number of images that `predict_batch` processes most efficiently."""

    def preprocess(
        self, image: ImageSource, bgr: bool = False
    ) -> tuple[np.ndarray, ImageTransform]:
        """Return the image as uint8 HWC RGB of `input_size`, and the transform that was applied."""
        return preprocess_image(image, self.input_size, self.resize_mode, bgr)

    @abc.abstractmethod
    def predict_batch(
        self, pixels: np.ndarray, transforms: Sequence[ImageTransform]
    ) -> Sequence[Prediction]:
        """Return a prediction for each of any number of preprocessed images."""

    @abc.abstractmethod
    def compute_check_outputs(self, pixels: np.ndarray) -> np.ndarray:
        """Return a short row of floats for each image, to compare one runtime with another.

        The row must depend on every layer, and continuously: take it before any argmax or NMS.
        """
