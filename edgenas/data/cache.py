"""The on-disk cache of decoded and resized images.

Every input size is resized directly from the decoded file, as in deployment, so a network trains on
exactly the pixels that it later receives. Test images are cached only for duplicate detection, and
are never returned as examples.
"""

import hashlib
import json
import math
import zlib
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Protocol

import numpy as np

from edgenas.core.errors import EdgenasError
from edgenas.core.files import write_json
from edgenas.core.records import ImageSize
from edgenas.data.cache_entries import get_cache_entry, require_disk_space
from edgenas.data.decoding import decode_to_formats, format_unreadable
from edgenas.data.duplicates import (
    BYTES_PER_COMPARED_IMAGE,
    THUMBNAIL_SIZE,
    find_copies,
    find_near_copies,
)
from edgenas.data.pixels import Examples, PixelFile, PixelFormat
from edgenas.data.sources import open_image_source
from edgenas.data.splits import Dataset, Split
from edgenas.data.targets import Targets
from edgenas.device.guard import MemoryGuard
from edgenas.runner.images import ResizeMode

_LAYOUT_VERSION = 4
_UNREADABLE_NAME = "unreadable.json"
_FINGERPRINTS_NAME = "fingerprints.npy"
_ORIGINAL_SIZES_NAME = "original-sizes.npy"
# Always stretched: the padding of letterboxed thumbnails would make unrelated images look similar.
_THUMBNAIL_FORMAT = PixelFormat(THUMBNAIL_SIZE, "stretch")
_MAX_UNREADABLE_FRACTION = 0.01
_DECODING_PROGRESS_FRACTION = 0.9


class ExampleSource(Protocol):
    """Provides the examples that a training reads, at a given input size."""

    def get_train_examples(self, size: ImageSize) -> Examples: ...

    def get_val_examples(self, size: ImageSize) -> Examples: ...


class ImageCache:
    """The images of a dataset, decoded once and stored at every one of `sizes`."""

    unreadable: dict[str, str]
    """The decoding error of every unreadable path."""
    copies: list[list[str]]
    """The sets of two or more paths that have identical pixels."""
    near_copies: list[list[str]]
    """The sets of two or more paths that have similar or identical pixels."""
    train_targets: Targets
    """The targets of the readable training images."""
    checksums: list[int | None]
    """The CRC-32 of every training and then every validation image, or None if unreadable."""

    def __init__(
        self,
        dataset: Dataset,
        sizes: Sequence[ImageSize],
        guard: MemoryGuard,
        on_progress: Callable[[float], None] = lambda fraction: None,
        resize_mode: ResizeMode = "stretch",
    ) -> None:
        """Open the cache entry, and build it first if it is missing or an image file changed."""
        # Sorted, so that runs that split the same images with different seeds use one entry.
        paths = sorted(dataset.train.paths + dataset.val.paths + dataset.test.paths)
        formats = _list_formats(sizes, resize_mode)
        identity = json.dumps([_LAYOUT_VERSION, dataset.root, paths, formats]).encode()
        stamps = open_image_source(dataset.root).get_file_stamps(paths)
        key = hashlib.sha256(identity + stamps.tobytes()).hexdigest()

        def write_entry(directory: Path) -> None:
            _write_entry(directory, dataset.root, paths, stamps[:, 0], formats, guard, on_progress)

        directory = get_cache_entry("images", key[:32], write_entry)
        self.resize_mode = resize_mode
        self.unreadable = json.loads((directory / _UNREADABLE_NAME).read_bytes())
        readable_paths = [path for path in paths if path not in self.unreadable]
        self._row_by_path = {path: row for row, path in enumerate(readable_paths)}
        self._original_sizes = np.load(directory / _ORIGINAL_SIZES_NAME)
        self._row_checksums, copy_ids, near_copy_ids = np.load(directory / _FINGERPRINTS_NAME)
        self.copies = _group_paths(readable_paths, copy_ids)
        self.near_copies = _group_paths(readable_paths, near_copy_ids)
        self._pixel_files = {
            pixel_format: PixelFile(_get_pixel_path(directory, pixel_format), pixel_format.size)
            for pixel_format in formats
        }
        for pixel_file in self._pixel_files.values():
            pixel_file.require_rows(len(readable_paths))
        self.set_splits(dataset)

    def set_splits(self, dataset: Dataset) -> None:
        """Use the splits of `dataset`, whose images must all be in this cache."""
        self._train_rows, self.train_targets = self._select_readable(dataset, dataset.train)
        self._val_rows, self._val_targets = self._select_readable(dataset, dataset.val)
        if not self.val_count:
            raise EdgenasError(
                f"No validation image can be read: {format_unreadable(self.unreadable)}"
            )
        rows = map(self._row_by_path.get, dataset.train.paths + dataset.val.paths)
        self.checksums = [None if row is None else int(self._row_checksums[row]) for row in rows]

    @property
    def train_count(self) -> int:
        return len(self._train_rows)

    @property
    def val_count(self) -> int:
        return len(self._val_rows)

    def get_train_examples(self, size: ImageSize) -> Examples:
        return self._create_examples(size, self._train_rows, self.train_targets)

    def get_val_examples(self, size: ImageSize) -> Examples:
        return self._create_examples(size, self._val_rows, self._val_targets)

    def _create_examples(self, size: ImageSize, rows: np.ndarray, targets: Targets) -> Examples:
        pixels = self._pixel_files[PixelFormat(size, self.resize_mode)]
        return Examples(pixels, rows, targets, self._original_sizes[rows], self.resize_mode)

    def _select_readable(self, dataset: Dataset, split: Split) -> tuple[np.ndarray, Targets]:
        """Return the pixel file rows and the targets of the readable images of `split`."""
        rows = np.array([self._row_by_path.get(path, -1) for path in split.paths])
        indices = np.flatnonzero(rows >= 0)
        return rows[indices], dataset.get_targets(split).select(indices)


def _list_formats(sizes: Sequence[ImageSize], resize_mode: ResizeMode) -> list[PixelFormat]:
    """Return the formats to store, by ascending pixel count.

    Checksums cover the last format and runs store them, so the order must never change.
    """
    sorted_sizes = sorted({*sizes, THUMBNAIL_SIZE}, key=math.prod)
    formats = [PixelFormat(size, resize_mode) for size in sorted_sizes]
    return formats if _THUMBNAIL_FORMAT in formats else [_THUMBNAIL_FORMAT, *formats]


def _group_paths(paths: list[str], set_ids: np.ndarray) -> list[list[str]]:
    """Return the paths of every id that occurs more than once in `set_ids`."""
    paths_by_id = defaultdict(list)
    for row in np.flatnonzero(np.bincount(set_ids)[set_ids] > 1):
        paths_by_id[set_ids[row]].append(paths[row])
    return list(paths_by_id.values())


def _get_pixel_path(directory: Path, pixel_format: PixelFormat) -> Path:
    (height, width), resize_mode = pixel_format
    return directory / f"{height}x{width}-{resize_mode}.rgb"


def _write_entry(
    directory: Path,
    root: str,
    paths: list[str],
    file_bytes: np.ndarray,
    formats: Sequence[PixelFormat],
    guard: MemoryGuard,
    on_progress: Callable[[float], None],
) -> None:
    """Decode `paths`, find their duplicates, and write all files of a cache entry."""
    required_bytes = 3 * len(paths) * sum(math.prod(size) for size, _ in formats)
    require_disk_space(directory, required_bytes, "The decoded images")
    unreadable: dict[str, str] = {}
    checksums: list[int] = []
    original_sizes = []
    for chunk in decode_to_formats(root, paths, formats, guard, file_bytes):
        for pixel_format, pixels in zip(formats, chunk.pixels, strict=True):
            with _get_pixel_path(directory, pixel_format).open("ab") as file:
                file.write(pixels.data)
        unreadable |= chunk.unreadable
        checksums += (zlib.crc32(image.data) for image in chunk.pixels[-1])
        original_sizes.append(chunk.original_sizes)
        on_progress(_DECODING_PROGRESS_FRACTION * (len(checksums) + len(unreadable)) / len(paths))
    if len(unreadable) > _MAX_UNREADABLE_FRACTION * len(paths):
        raise EdgenasError(
            f"{len(unreadable):,} of {len(paths):,} images in {root} cannot be read, which is "
            f"over {_MAX_UNREADABLE_FRACTION:.0%}. Repair them, or remove them and start a new "
            f"run: {format_unreadable(unreadable)}"
        )
    guard.require_memory(BYTES_PER_COMPARED_IMAGE * len(paths), "Detecting duplicate images")
    thumbnails = PixelFile(_get_pixel_path(directory, _THUMBNAIL_FORMAT), THUMBNAIL_SIZE)
    copy_ids = find_copies(thumbnails, checksums)
    near_copy_ids = find_near_copies(
        thumbnails,
        [path for path in paths if path not in unreadable],
        copy_ids,
        lambda fraction: on_progress(1 - (1 - _DECODING_PROGRESS_FRACTION) * (1 - fraction)),
    )
    np.save(directory / _FINGERPRINTS_NAME, [np.array(checksums), copy_ids, near_copy_ids])
    np.save(directory / _ORIGINAL_SIZES_NAME, np.concatenate(original_sizes))
    write_json(directory / _UNREADABLE_NAME, unreadable)
