"""Checking that an exported model's outputs match PyTorch's."""

import numpy as np

from edgenas.core.records import JsonObject, Precision
from edgenas.runner.predictors.base import Predictor
from edgenas.runner.self_check import create_check_images, require_close

# Relative to the largest logit, or to 1. For INT8 it is added to the quantization error.
_RELATIVE_TOLERANCES = {"fp32": 1e-3, "fp16": 0.03, "int8": 0.03}
# An engine rounds differently from ONNX Runtime, but by a similar amount.
_ROUNDING_ERROR_FACTOR = 2


class ReferenceOutputs:
    """PyTorch's check outputs for some preprocessed images, and the tolerance around them."""

    def __init__(self, pytorch: Predictor, pixels: np.ndarray, has_softmax: bool = False) -> None:
        self._pytorch, self._pixels, self._has_softmax = pytorch, pixels, has_softmax
        self._outputs = logits = pytorch.compute_check_outputs(pixels)
        if has_softmax:  # which determines the logits up to a constant
            logits = np.log(np.maximum(self._outputs, np.finfo(np.float32).tiny))
            logits -= logits.mean(axis=1, keepdims=True)
        # A softmax changes by at most half as much as its logits.
        self._scale = max(1.0, float(np.abs(logits).max())) / (2 if has_softmax else 1)

    def require_close(
        self, predictor: Predictor, name: str, precision: Precision, rounding_error: float = 0
    ) -> float:
        """Return `predictor`'s largest difference, or raise if it exceeds the tolerance.

        `rounding_error` is the difference that the ONNX files have at `precision`.
        """
        outputs = predictor.compute_check_outputs(self._pixels)
        tolerance = self._compute_tolerance(precision, rounding_error)
        return require_close(outputs, self._outputs, tolerance, name)

    def compute_difference(self, predictor: Predictor) -> float:
        return float(np.abs(predictor.compute_check_outputs(self._pixels) - self._outputs).max())

    def create_self_check(
        self, onnx_predictor: Predictor, precision: Precision, rounding_error: float
    ) -> JsonObject:
        """Return check.json, against which a bundle's runner checks an engine that it rebuilds."""
        pixels = create_check_images(self._pixels.shape[1:3])
        synthetic = ReferenceOutputs(self._pytorch, pixels, self._has_softmax)
        rounding_error = max(rounding_error, synthetic.compute_difference(onnx_predictor))
        return {
            "tolerance": synthetic._compute_tolerance(precision, rounding_error),
            "outputs": synthetic._outputs.tolist(),
        }

    def _compute_tolerance(self, precision: Precision, rounding_error: float) -> float:
        relative_tolerance = _RELATIVE_TOLERANCES[precision]
        return relative_tolerance * self._scale + _ROUNDING_ERROR_FACTOR * rounding_error
