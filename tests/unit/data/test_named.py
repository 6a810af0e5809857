import gzip
import hashlib
import io
import pickle
import struct
import tarfile
from urllib.error import URLError

import numpy as np
import pytest
from torchvision import datasets

from edgenas import EdgenasError
from edgenas.core.files import get_cache_directory
from edgenas.data.named import SAMPLE_FILE
from edgenas.data.sources import open_image_source, resolve_root
from tests.support.datasets import RANDOM_IMAGES, RANDOM_PLANAR_IMAGES, load_class_dataset

LABELS = [0, 1, 2] * 4


@pytest.fixture
def offline(tmp_path, monkeypatch):
    def raise_network_error(*arguments, **options):
        raise URLError("no network")

    monkeypatch.setenv("EDGENAS_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(datasets.utils, "_get_redirect_url", raise_network_error)


def compute_md5(content):
    return hashlib.md5(content).hexdigest()


def install_cifar(dataset_class, monkeypatch):
    """Write a small archive in the published format, and make torchvision accept its checksums.

    Returns the expected pixels, and the name of class 1.
    """
    label_key = "labels" if dataset_class is datasets.CIFAR10 else "fine_labels"
    batch = pickle.dumps({"data": RANDOM_PLANAR_IMAGES, label_key: LABELS})
    meta = pickle.dumps({dataset_class.meta["key"]: ["c", "b", "a"]})
    path = get_cache_directory("downloads") / dataset_class.filename
    with tarfile.open(path, "w:gz") as archive:
        for name, content in {"batch": batch, dataset_class.meta["filename"]: meta}.items():
            entry = tarfile.TarInfo(f"{dataset_class.base_folder}/{name}")
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))
    monkeypatch.setattr(dataset_class, "tgz_md5", compute_md5(path.read_bytes()))
    monkeypatch.setattr(dataset_class, "meta", dataset_class.meta | {"md5": compute_md5(meta)})
    for name in ("train_list", "test_list"):
        monkeypatch.setattr(dataset_class, name, [["batch", compute_md5(batch)]])
    return RANDOM_IMAGES, "b"


def install_fashion_mnist(dataset_class, monkeypatch):
    """Like `install_cifar`, for Fashion-MNIST's four files."""
    directory, resources = get_cache_directory("downloads") / "FashionMNIST/raw", []
    images = struct.pack(">4i", 2051, 12, 32, 32) + RANDOM_IMAGES[..., 0].tobytes()
    for name, _ in dataset_class.resources:
        content = images if "images" in name else struct.pack(">2i", 2049, 12) + bytes(LABELS)
        (directory / name).write_bytes(gzip.compress(content))
        resources.append((name, compute_md5((directory / name).read_bytes())))
    monkeypatch.setattr(dataset_class, "resources", resources)
    return RANDOM_IMAGES[..., [0, 0, 0]], "Trouser"


@pytest.mark.parametrize(
    ("name", "dataset_class", "install_files"),
    [
        ("CIFAR-10", datasets.CIFAR10, install_cifar),
        ("cifar100", datasets.CIFAR100, install_cifar),
        ("FashionMNIST", datasets.FashionMNIST, install_fashion_mnist),
    ],
)
def test_named_dataset_loads_offline_from_directory_in_error_message(
    offline, monkeypatch, name, dataset_class, install_files
):
    source = open_image_source(resolve_root(name))
    expected_message = f"could not be downloaded.*into {get_cache_directory('downloads')}"
    with pytest.raises(EdgenasError, match=expected_message):
        source.list_images()
    pixels, class_name = install_files(dataset_class, monkeypatch)
    expected_paths = [f"test/{index}" for index in (1, 4, 7, 10)]
    assert source.list_images().splits["test"][class_name] == expected_paths
    image, original_size = source.load_image("train/7")
    assert np.array_equal(image, pixels[7]) and original_size == (32, 32)


def test_sample_dataset_is_small_and_licensed():
    assert sum(len(split.paths) for split in load_class_dataset(None).splits.values()) == 5000
    assert SAMPLE_FILE.stat().st_size < 3e6
    assert "Zalando" in SAMPLE_FILE.with_name("LICENSE").read_text()
