"""The images and annotations of a data source, before the missing splits are sampled."""

import unicodedata
from dataclasses import dataclass, field
from typing import Any

from edgenas.core.errors import EdgenasError

SPLIT_NAMES = ("train", "val", "test")
SPLIT_ALIASES = {
    "train": "train", "training": "train",
    "val": "val", "valid": "val", "validation": "val",
    "test": "test", "testing": "test",
}  # fmt: skip

ImagesByClass = dict[str, list[str]]


def parse_split_name(name: str | None, location: str) -> str:
    """Return the member of SPLIT_NAMES that `name` is an alias of.

    `name` is None for a table without a split column, which means "train". `location`, such as
    "line 3", is for the error message.
    """
    if name is None:
        return "train"
    if name.lower() not in SPLIT_ALIASES:
        raise EdgenasError(f"{location} has the split {name!r}. Use train, val or test.")
    return SPLIT_ALIASES[name.lower()]


@dataclass
class Listing:
    """Image paths, relative to `root`, in the splits that the user defined."""

    root: str
    splits: dict[str, ImagesByClass]
    """Paths by split name and class. A task without classes puts all images in one class."""
    groups: dict[str, str] = field(default_factory=dict)
    """Group names by path. A group, such as the frames of a video, must stay in one split."""
    annotations: dict[str, Any] = field(default_factory=dict)
    """The task's JSON value for every path, or empty if the classes are the targets."""
    warnings: list[str] = field(default_factory=list)

    def add_image(self, split: str, class_name: str, path: str) -> None:
        # macOS stores accents decomposed, and a name must map to the same class in every split.
        class_name = unicodedata.normalize("NFC", class_name).strip()
        self.splits.setdefault(split, {}).setdefault(class_name, []).append(path)

    def warn_skipped(self, paths: list[str], reason: str) -> None:
        """Add a warning that `paths` were skipped, unless `paths` is empty."""
        if paths:
            self.warnings.append(f"Skipped {len(paths):,} image(s) {reason} (first: {paths[0]!r}).")

    def list_paths(self) -> list[str]:
        """Return the image paths of all splits and classes."""
        return [
            path for images in self.splits.values() for paths in images.values() for path in paths
        ]
