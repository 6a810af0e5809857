"""Datasets that are stored as arrays instead of image files."""

import hashlib
import json
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from edgenas.core.files import write_json
from edgenas.core.records import ImageSize
from edgenas.data.cache_entries import get_cache_entry
from edgenas.data.listing import Listing
from edgenas.data.pixels import PixelFile, PixelFormat
from edgenas.runner.images import create_transform

RAW_FORMAT_NAME = "edgenas-pixel-format.json"
"""Holds the PixelFormat of a RawArrayDataset, and identifies the directory as one."""
RAW_SIZES_DTYPE = "<i4"
_SIZE_NAME = "size.json"
_LABELS_NAME = "labels.json"
_IMAGES_PER_WRITE = 4096


class Shard(NamedTuple):
    """Consecutive images of one split. All shards of a dataset have the same image size."""

    split: str
    pixels: np.ndarray
    """uint8 NHWC, or NHW for grayscale."""
    labels: Sequence[int] | np.ndarray
    classes: Sequence[str]


class ArrayDataset:
    """Arrays that are unpacked into the cache once. An image's path is like `train/17`."""

    def __init__(
        self, root: str, files: Sequence[Path], read_shards: Callable[[], Iterable[Shard]]
    ) -> None:
        """`read_shards` is called on first use, and again after any of `files` has changed."""
        stamps = [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files]
        self._key = hashlib.sha256(json.dumps([root, stamps]).encode()).hexdigest()[:15]
        self._root, self._read_shards = root, read_shards

    def list_images(self) -> Listing:
        listing = Listing(self._root, {})
        contents = json.loads((self._directory / _LABELS_NAME).read_bytes())
        for split, labels in contents["labels"].items():
            for index, label in enumerate(labels):
                listing.add_image(split, contents["classes"][label], f"{split}/{index}")
        return listing

    def load_image(self, path: str) -> tuple[Image.Image, ImageSize]:
        """Return the RGB image and its original (height, width)."""
        split, index = path.split("/")
        pixels = self._pixel_files[split][np.array([int(index)])][0]
        return Image.fromarray(pixels), self._size

    def count_pixels(self, path: str) -> int:
        height, width = self._size
        return height * width

    def get_file_stamps(self, paths: Sequence[str]) -> np.ndarray:
        """Return N x 2 stamps as ImageFiles does: a file size of 0, and the dataset's cache key."""
        return np.tile([0, int(self._key, 16)], (len(paths), 1))

    @cached_property
    def _size(self) -> ImageSize:
        height, width = json.loads((self._directory / _SIZE_NAME).read_bytes())
        return height, width

    @cached_property
    def _pixel_files(self) -> dict[str, PixelFile]:
        return {file.stem: PixelFile(file, self._size) for file in self._directory.glob("*.rgb")}

    @cached_property
    def _directory(self) -> Path:
        return get_cache_entry(
            "packs", self._key, lambda directory: _write_shards(self._read_shards(), directory)
        )


class RawArrayDataset(ArrayDataset):
    """A directory of resized images that `raw_dataset.write_raw_dataset` wrote."""

    def __init__(self, root: str) -> None:
        super().__init__(root, [], list)
        (height, width), resize_mode = json.loads(Path(root, RAW_FORMAT_NAME).read_bytes())
        self._directory, self._size = Path(root), (height, width)
        self._format = PixelFormat(self._size, resize_mode)

    def load_image(self, path: str) -> tuple[Image.Image, ImageSize]:
        """Return the stored image without its padding, and the (height, width) of its source.

        Resizing the result to the stored format reproduces the stored pixels.
        """
        image, _ = super().load_image(path)
        split, index = path.split("/")
        transform = create_transform(self._original_sizes[split][int(index)], *self._format)
        (top, left), (height, width) = transform.padding, transform.resized_size
        return image.crop((left, top, left + width, top + height)), transform.original_size

    @cached_property
    def _original_sizes(self) -> dict[str, np.ndarray]:
        files = self._directory.glob("*.sizes")
        return {file.stem: np.fromfile(file, RAW_SIZES_DTYPE).reshape(-1, 2) for file in files}


def _write_shards(shards: Iterable[Shard], directory: Path) -> None:
    labels_by_split: dict[str, list[int]] = {}
    for split, pixels, labels, classes in shards:
        with (directory / f"{split}.rgb").open("ab") as file:
            for start in range(0, len(pixels), _IMAGES_PER_WRITE):
                batch = pixels[start : start + _IMAGES_PER_WRITE]
                file.write((batch if batch.ndim == 4 else batch[..., None].repeat(3, 3)).tobytes())
        labels_by_split.setdefault(split, []).extend(map(int, labels))
        write_json(directory / _SIZE_NAME, pixels.shape[1:3])
        contents = {"classes": list(classes), "labels": labels_by_split}
        pixels = batch = np.empty(0)  # free this shard before the next one is read
    write_json(directory / _LABELS_NAME, contents, indent=None)
