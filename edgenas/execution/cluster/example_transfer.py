"""The training and validation examples of one input size, as an artifact. Test images stay out.

As in an ImageCache, both splits are rows of one pixel file, and the name of that file's directory
is a hash of its content. A task that caches values computed from the pixels relies on both.
"""

import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from edgenas.core.records import ImageSize
from edgenas.data.cache import ExampleSource
from edgenas.data.pixels import Examples, PixelFile
from edgenas.data.targets import Targets
from edgenas.execution.cluster.transport.file_transfer import CHUNK_BYTES, FileChunk, split_content

_PIXELS_NAME = "pixels.rgb"
_SPLIT_NAMES = ("train", "val")
_LABELS_DTYPE, _SIZES_DTYPE = "<i8", "<i4"


def serialize_examples(images: ExampleSource, size: ImageSize) -> Iterator[FileChunk]:
    """Yield the files from which ReceivedExamples rebuilds the examples of `images` at `size`."""
    images_per_chunk = max(CHUNK_BYTES // (3 * size[0] * size[1]), 1)
    splits = images.get_train_examples(size), images.get_val_examples(size)
    for name, examples in zip(_SPLIT_NAMES, splits, strict=True):
        metadata = {
            "size": size,
            "resize_mode": examples.resize_mode,
            "annotations": list(examples.targets.annotations),
        }
        yield from split_content(f"{name}.json", json.dumps(metadata).encode())
        yield from split_content(f"{name}.labels", examples.labels.astype(_LABELS_DTYPE).tobytes())
        if examples.original_sizes is not None:
            original_sizes = examples.original_sizes.astype(_SIZES_DTYPE)
            yield from split_content(f"{name}.sizes", original_sizes.tobytes())
        for start in range(0, len(examples), images_per_chunk):
            rows = examples.rows[start : start + images_per_chunk]
            yield FileChunk(_PIXELS_NAME, examples.pixels[rows].tobytes())


class ReceivedExamples:
    """A worker's ExampleSource, which reads the artifacts that it has received."""

    def __init__(self) -> None:
        self._directories: dict[ImageSize, Path] = {}
        self._splits: dict[ImageSize, dict[str, Examples]] = {}

    def add_artifact(self, size: ImageSize, directory: Path) -> None:
        """Serve the examples in `directory` for `size`."""
        # Every job gets the same objects, so that pixels stay resident on the device.
        if self._directories.get(size) != directory:
            self._splits[size] = _load_splits(directory, size)
            self._directories[size] = directory

    def clear(self) -> None:
        self._directories.clear()
        self._splits.clear()

    def get_train_examples(self, size: ImageSize) -> Examples:
        return self._splits[size]["train"]

    def get_val_examples(self, size: ImageSize) -> Examples:
        return self._splits[size]["val"]


def _load_splits(directory: Path, size: ImageSize) -> dict[str, Examples]:
    pixels = PixelFile(directory / _PIXELS_NAME, size)
    splits, first_row = {}, 0
    for name in _SPLIT_NAMES:
        metadata = json.loads((directory / f"{name}.json").read_bytes())
        labels = np.fromfile(directory / f"{name}.labels", _LABELS_DTYPE)
        original_sizes = None
        if (sizes_path := directory / f"{name}.sizes").exists():
            original_sizes = np.fromfile(sizes_path, _SIZES_DTYPE).reshape(-1, 2)
        rows = np.arange(first_row, first_row + len(labels))
        targets = Targets(labels, metadata["annotations"] or ())
        splits[name] = Examples(pixels, rows, targets, original_sizes, metadata["resize_mode"])
        first_row += len(labels)
    pixels.require_rows(first_row)
    return splits
