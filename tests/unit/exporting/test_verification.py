"""The tolerances of the comparison with PyTorch."""

from types import SimpleNamespace

import numpy as np
import pytest
from scipy.special import softmax

from edgenas import EdgenasError
from edgenas.exporting.verification import ReferenceOutputs

PIXELS = np.zeros((2, 4, 4, 3), np.uint8)
LOGITS = np.array([10.0, -4.0, -6.0], np.float32)


def create_constant_predictor(row):
    return SimpleNamespace(compute_check_outputs=lambda pixels: np.tile(row, (len(pixels), 1)))


@pytest.mark.parametrize(
    ("outputs", "has_softmax", "precision", "rounding_error", "tolerance"),
    [
        (LOGITS, False, "fp32", 0, 0.01),
        (LOGITS / 100, False, "fp32", 0, 0.001),
        (LOGITS, False, "fp16", 0, 0.3),
        (LOGITS, False, "int8", 0.5, 1.3),
        (softmax(LOGITS), True, "fp16", 0, 0.15),
    ],
)
def test_require_close_scales_the_tolerance_with_the_largest_logit(
    outputs, has_softmax, precision, rounding_error, tolerance
):
    reference = ReferenceOutputs(create_constant_predictor(outputs), PIXELS, has_softmax)

    def require_close(offset):
        predictor = create_constant_predictor(outputs + offset)
        return reference.require_close(predictor, "The engine", precision, rounding_error)

    assert require_close(0.95 * tolerance) == pytest.approx(0.95 * tolerance, rel=1e-3)
    for offset in (1.05 * tolerance, -1.05 * tolerance, np.nan):
        with pytest.raises(EdgenasError, match="The engine disagrees with PyTorch"):
            require_close(offset)


@pytest.mark.parametrize(("rounding_error", "tolerance"), [(0.1, 0.8), (1.0, 2.3)])
def test_create_self_check_allows_for_the_larger_rounding_error(rounding_error, tolerance):
    reference = ReferenceOutputs(create_constant_predictor(LOGITS), PIXELS)
    onnx_predictor = create_constant_predictor(LOGITS + 0.25)
    self_check = reference.create_self_check(onnx_predictor, "int8", rounding_error)
    assert self_check == {"tolerance": pytest.approx(tolerance), "outputs": [LOGITS.tolist()] * 8}
