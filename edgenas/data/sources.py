"""Resolving the --data option, and opening the image files or array dataset at a root."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from edgenas.core.errors import EdgenasError
from edgenas.core.records import ImageSize
from edgenas.data.array_dataset import RAW_FORMAT_NAME, ArrayDataset, RawArrayDataset
from edgenas.data.imagenet32 import open_imagenet32
from edgenas.data.named import DATASET_NAMES, SAMPLE_NAME, find_dataset_name, open_named_dataset
from edgenas.runner.images import count_decoded_pixels, load_image

LAYOUT_HINT = (
    "Expected one directory per class, either directly or inside train, val and test, "
    "or a CSV file of paths and labels."
)
_TABLE_SUFFIXES = (".csv", ".tsv", ".txt")


class ImageFiles:
    """The image files under the directory `root`. Paths are relative to `root`."""

    def __init__(self, root: str) -> None:
        self._root = root

    def load_image(self, path: str) -> tuple[Image.Image, ImageSize]:
        """Return the upright RGB image, and its (height, width) before JPEG draft decoding."""
        return load_image(f"{self._root}/{path}")

    def count_pixels(self, path: str) -> int:
        """Return the pixel count of the image that `load_image` gives, from the file's header."""
        return count_decoded_pixels(f"{self._root}/{path}")

    def get_file_stamps(self, paths: Sequence[str]) -> np.ndarray:
        """Return N x 2 stamps: each file's size and modification time, or zeros if missing."""
        stamps = np.zeros((len(paths), 2), np.int64)
        for row, path in enumerate(paths):
            try:
                status = os.stat(f"{self._root}/{path}")  # noqa: PTH116 - Path triples the time
            except OSError:
                continue
            stamps[row] = status.st_size, status.st_mtime_ns
        return stamps


def open_image_source(root: str) -> ImageFiles | ArrayDataset:
    """Return the reader for `root`, which is a dataset name or an absolute path."""
    if root in DATASET_NAMES:
        return open_named_dataset(root)
    if Path(root, RAW_FORMAT_NAME).is_file():
        return RawArrayDataset(root)
    return open_imagenet32(root) or ImageFiles(root)


def resolve_root(data: str | os.PathLike[str] | None) -> str:
    """Return the value of --data as a dataset name, or an absolute directory or table path."""
    if data is None:
        return SAMPLE_NAME
    root = Path(data).expanduser()
    if not root.exists() and isinstance(data, str) and (name := find_dataset_name(data)):
        return name
    is_table = root.is_file() and root.suffix.lower() in _TABLE_SUFFIXES
    if not os.fspath(data) or not (root.is_dir() or is_table):
        problem = "is not a directory or a CSV file" if root.is_file() else "does not exist"
        raise EdgenasError(
            f"--data {os.fspath(data)!r} {problem}. {LAYOUT_HINT} "
            f"The named datasets are {', '.join(DATASET_NAMES)}."
        )
    return str(root.parent.resolve() / root.name if is_table else root.resolve())


def get_image_root(source: str) -> str:
    """Return the root of the image paths of `source`: a table's directory, or else `source`."""
    return (
        str(Path(source).parent)
        if source not in DATASET_NAMES and Path(source).is_file()
        else source
    )
