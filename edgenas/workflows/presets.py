"""Published protocols and the demonstration: default values that options may override."""

from typing import Any, NamedTuple

from edgenas.core.records import PaperRecipe


class Preset(NamedTuple):
    search: dict[str, Any]
    """The `search` options that differ from the algorithm's defaults."""
    final_epochs: float
    batch_size: int | None = None
    """The final training's batch size."""
    recipe: PaperRecipe | None = None
    network: dict[str, Any] = {}  # noqa: RUF012 - never mutated
    """Fields that override those of the derived architecture."""


_CIFAR = PaperRecipe(learning_rate=0.025, decay="cosine", weight_decay=3e-4, cutout=1 / 2)
_IMAGENET = PaperRecipe(learning_rate=0.1, decay="linear", weight_decay=3e-5, label_smoothing=0.1)
_FULL_SIZE = {"cells": 20, "channels": 36}
# ECoProNAS never resets its weights, so it searches at the final width.
_ECOPRONAS = {"algorithm": "ecopronas", "channels": 36}

PRESETS = {
    "darts-cifar10": Preset({"algorithm": "darts"}, 600, 96, _CIFAR, _FULL_SIZE),
    "xnas-cifar10": Preset({"algorithm": "xnas"}, 600, 96, _CIFAR, _FULL_SIZE),
    "pdarts-cifar10": Preset(
        {"algorithm": "pdarts"}, 600, 128, _CIFAR, _FULL_SIZE | {"drop_path": 0.3}
    ),
    "ecopronas-cifar10": Preset(_ECOPRONAS, 600, 128, _CIFAR, {"drop_path": 0.3}),
    "pdarts-imagenet32": Preset(
        {"algorithm": "pdarts"}, 250, 128, _IMAGENET, _FULL_SIZE | {"drop_path": 0}
    ),
    "ecopronas-imagenet32": Preset(_ECOPRONAS, 250, 128, _IMAGENET, {"drop_path": 0}),
    # 2,941 images leave 2,500 for training after the validation split.
    "demonstration": Preset(
        {"algorithm": "ecopronas", "channels": 8, "epochs": 65, "max_images": 2941}, 15
    ),
}
