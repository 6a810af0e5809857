"""The workload for timing whole predictions. TensorRT's child process imports this module."""

from itertools import cycle

import numpy as np

from edgenas.runner.images import create_transform
from edgenas.runner.predictors.base import Predictor


class PredictionStream:
    """Cycles through preprocessed images (uint8 NHWC), one image per prediction."""

    def __init__(self, pixels: np.ndarray) -> None:
        self._batches = cycle(pixels[:, None])
        size = pixels.shape[1:3]
        self._identity_transforms = [create_transform(size, size, "stretch")]

    def predict_next(self, predictor: Predictor) -> None:
        predictor.predict_batch(next(self._batches), self._identity_transforms)
