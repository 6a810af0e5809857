"""Writing a dataset as resized pixels, for a machine that does not have the image files."""

from pathlib import Path
from typing import Any

from edgenas.core.errors import EdgenasError
from edgenas.core.files import write_json
from edgenas.core.records import ImageSize
from edgenas.data.array_dataset import RAW_FORMAT_NAME, RAW_SIZES_DTYPE
from edgenas.data.decoding import decode_to_formats, format_unreadable
from edgenas.data.pixels import PixelFormat
from edgenas.data.splits import Dataset, Split
from edgenas.device.guard import MemoryGuard
from edgenas.runner.images import ResizeMode


def write_raw_dataset(
    directory: Path, dataset: Dataset, size: ImageSize, resize_mode: ResizeMode, guard: MemoryGuard
) -> tuple[Dataset, dict[str, str]]:
    """Write the images of `dataset`, resized to `size`, into the existing `directory`.

    Returns the dataset of the written images, whose root is `directory`, and the decoding error of
    every path that was skipped. Decoding the returned dataset with `size` and `resize_mode` gives
    the same pixels and transforms as decoding `dataset`.
    """
    pixel_format = PixelFormat(size, resize_mode)
    splits: dict[str, Split] = {}
    annotations: dict[str, Any] = {}
    unreadable: dict[str, str] = {}
    for name, split in dataset.splits.items():
        errors = _write_split(directory / name, dataset.root, split.paths, pixel_format, guard)
        indices = [index for index, path in enumerate(split.paths) if path not in errors]
        if not indices:
            raise EdgenasError(f"No {name} image can be read: {format_unreadable(errors)}")
        unreadable |= errors
        raw_paths = [f"{name}/{row}" for row in range(len(indices))]
        splits[name] = Split(paths=raw_paths, labels=[split.labels[index] for index in indices])
        if dataset.annotations:
            for raw_path, index in zip(raw_paths, indices, strict=True):
                annotations[raw_path] = dataset.annotations[split.paths[index]]
    write_json(directory / RAW_FORMAT_NAME, pixel_format)
    fields = {"root": str(directory), "annotations": annotations, **splits}
    return dataset.model_copy(update=fields), unreadable


def _write_split(
    stem: Path, root: str, paths: list[str], pixel_format: PixelFormat, guard: MemoryGuard
) -> dict[str, str]:
    """Write `stem`.rgb and `stem`.sizes, and return the decoding errors by path."""
    unreadable: dict[str, str] = {}
    with (
        stem.with_suffix(".rgb").open("wb") as pixel_file,
        stem.with_suffix(".sizes").open("wb") as size_file,
    ):
        for chunk in decode_to_formats(root, paths, [pixel_format], guard):
            pixel_file.write(chunk.pixels[0].tobytes())
            size_file.write(chunk.original_sizes.astype(RAW_SIZES_DTYPE).tobytes())
            unreadable |= chunk.unreadable
    return unreadable
