"""Verification of an engine on a board that has neither torch nor the training images."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Callable

import numpy as np

from .errors import EdgenasError

CHECK_NAME = "check.json"
_PATCHES_PER_SIDE = (1, 2, 3, 4, 6, 8, 12, 16)


def create_check_images(size: tuple[int, int]) -> np.ndarray:
    """Return grids of random colors as uint8 NHWC. Being synthetic, they expose no user's image."""
    rng = np.random.RandomState(0)  # its stream is the same in every NumPy version
    images = []
    for patch_count in _PATCHES_PER_SIDE:
        colors = (32 + 192 * rng.random_sample((patch_count, patch_count, 3))).astype(np.uint8)
        rows, columns = (np.arange(side) * patch_count // side for side in size)
        images.append(colors[rows][:, columns])
    return np.stack(images)


def check_outputs(
    compute_outputs: Callable[[np.ndarray], np.ndarray],
    bundle_directory: Path,
    input_size: tuple[int, int],
) -> None:
    """Raise unless `compute_outputs` on the check images matches the bundle's check.json."""
    check = json.loads((bundle_directory / CHECK_NAME).read_bytes())
    outputs = compute_outputs(create_check_images(input_size))
    require_close(outputs, np.array(check["outputs"]), check["tolerance"], "The engine")


def require_close(
    outputs: np.ndarray, expected: np.ndarray, tolerance: float, description: str
) -> float:
    """Return the largest absolute difference, or raise if it exceeds `tolerance`.

    `description` names the source of `outputs` at the start of the error message.
    """
    difference = float(np.abs(outputs - expected).max())
    if not difference <= tolerance:  # NaN fails too
        raise EdgenasError(
            f"{description} disagrees with PyTorch: outputs differ by up to {difference:.3g}, "
            f"and the tolerance is {tolerance:.3g}. It was not saved."
        )
    return difference
