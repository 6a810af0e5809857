"""The datasets that --data accepts by name."""

from collections.abc import Iterator
from functools import partial
from http.client import HTTPException
from pathlib import Path
from typing import Any

import numpy as np

from edgenas.core.errors import EdgenasError
from edgenas.core.files import get_cache_directory
from edgenas.data.array_dataset import ArrayDataset, Shard

SAMPLE_NAME = "sample"
SAMPLE_FILE = Path(__file__).parent / "sample" / "fashion-mnist.npz"
_TORCHVISION_CLASSES = {
    "cifar10": "CIFAR10",
    "cifar100": "CIFAR100",
    "fashion-mnist": "FashionMNIST",
}
DATASET_NAMES = (SAMPLE_NAME, *_TORCHVISION_CLASSES)


def find_dataset_name(text: str) -> str | None:
    """Return the dataset name that matches `text` apart from case and separators, or None."""
    return next(
        (name for name in DATASET_NAMES if _normalize_name(name) == _normalize_name(text)), None
    )


def open_named_dataset(name: str) -> ArrayDataset:
    """Return the dataset `name`. Any download happens when its images are first accessed."""
    if name == SAMPLE_NAME:
        return ArrayDataset(name, [SAMPLE_FILE], _read_sample)
    return ArrayDataset(name, [], partial(_download_shards, name))


def _normalize_name(name: str) -> str:
    return "".join(character for character in name.lower() if character not in "-_ ")


def _read_sample() -> Iterator[Shard]:
    with np.load(SAMPLE_FILE) as arrays:
        for split in ("train", "test"):
            yield Shard(split, arrays[split], arrays[f"{split}_labels"], arrays["classes"].tolist())


def _download_shards(name: str) -> Iterator[Shard]:
    # torchvision imports torch, which a decoding worker must not load.
    from torchvision import datasets

    dataset_class = getattr(datasets, _TORCHVISION_CLASSES[name])
    directory = get_cache_directory("downloads")
    for split in ("train", "test"):
        try:
            # torchvision unpickles CIFAR's files only if they have the published checksums.
            dataset = dataset_class(directory, train=split == "train", download=True)
        except (OSError, RuntimeError, HTTPException) as error:
            raise EdgenasError(
                f"{name} could not be downloaded ({' '.join(str(error).split())}). Connect to the "
                f"internet once, or copy {_describe_manual_download(dataset_class, directory)} "
                "from another machine. The files must have the published checksums, so do not "
                "recompress them."
            ) from error
        yield Shard(split, np.asarray(dataset.data), np.asarray(dataset.targets), dataset.classes)


def _describe_manual_download(dataset_class: Any, directory: Path) -> str:
    """Return "FILES into DIRECTORY" for a torchvision dataset class."""
    if hasattr(dataset_class, "url"):
        return f"{dataset_class.url} into {directory}"
    files = ", ".join(file for file, _ in dataset_class.resources)
    raw_directory = directory / dataset_class.__name__ / "raw"
    return f"{files} of {dataset_class.mirrors[0]} into {raw_directory}"
