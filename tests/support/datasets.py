"""Synthetic datasets in every supported layout."""

import pickle
import struct

import numpy as np
from PIL import Image

from edgenas.data.sources import resolve_root
from edgenas.data.splits import split_dataset
from edgenas.tasks.classification.source import list_class_images

COLORS = {"blue": (40, 40, 200), "green": (40, 200, 40), "red": (200, 40, 40)}
EXIF_ORIENTATION_TAG = 0x0112
RANDOM_IMAGES = np.random.default_rng(0).integers(0, 256, (12, 32, 32, 3), np.uint8)
RANDOM_PLANAR_IMAGES = np.ascontiguousarray(RANDOM_IMAGES.transpose(0, 3, 1, 2).reshape(12, -1))
"""RANDOM_IMAGES as CIFAR and ImageNet32 store them."""
_IMAGENET32_FILE_NAMES = [*(f"train_data_batch_{number}" for number in range(1, 11)), "val_data"]


def write_class_images(root, per_class=40, size=(16, 16), classes=COLORS, seed=0):
    """Write noisy single-color images, which any network can classify, and return `root`."""
    rng = np.random.default_rng(seed)
    for name, color in classes.items():
        (root / name).mkdir(parents=True)
        for index in range(per_class):
            pixels = np.clip(rng.normal(color, 40, (*size, 3)), 0, 255).astype(np.uint8)
            Image.fromarray(pixels).save(root / name / f"{index}.png")
    return root


def create_empty_files(root, paths):
    for path in paths:
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).touch()


def load_class_dataset(data):
    """List the classes of `data`, a value of --data, and split the images with seed 0."""
    return split_dataset(list_class_images(resolve_root(data)), seed=0)


def create_exif(orientation):
    exif = Image.Exif()
    exif[EXIF_ORIENTATION_TAG] = orientation
    return exif


def pickle_as_python_2(fields):
    """Pickle `data` and `labels` with the bytes of Python 2's NumPy, like the published files."""
    data = fields["data"]
    return b"".join([
        b"\x80\x02}(U\x04datacnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85U\x01b\x87R",
        b"(K\x01K", bytes([len(data)]), b"M\x00\x0c\x86cnumpy\ndtype\nU\x02u1K\x00K\x01\x87R",
        b"(K\x03U\x01|NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\x00tb\x89T",
        struct.pack("<i", data.size), data.tobytes(), b"tbU\x06labels](",
        *(b"M" + struct.pack("<H", label) for label in fields["labels"]), b"eu.",
    ])  # fmt: skip


def write_imagenet32(root, file_format=2, labels=(1, 2, 1000) * 4):
    """Write a tiny ImageNet32. `file_format` is "npz", "py2" or a pickle protocol number."""
    for index, name in enumerate(_IMAGENET32_FILE_NAMES):
        fields = {
            "data": RANDOM_PLANAR_IMAGES + np.uint8(50 * index % 256),
            "labels": list(labels),
            "mean": np.zeros(3072),
        }
        directory = root / f"Imagenet32_{name.split('_')[0]}_npz" if file_format == "npz" else root
        directory.mkdir(parents=True, exist_ok=True)
        if file_format == "npz":
            np.savez(directory / name, **fields)
        elif file_format == "py2":
            (directory / name).write_bytes(pickle_as_python_2(fields))
        else:
            (directory / name).write_bytes(pickle.dumps(fields, file_format))
    return str(root)
