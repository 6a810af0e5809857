"""Rebuild the bundled sample and the example images from Fashion-MNIST's IDX files.

Usage: python tools/make_sample.py IDX_DIRECTORY
"""

import gzip
import sys
from pathlib import Path

import numpy as np
from PIL import Image

ROOT = Path(__file__).parent.parent
CLASSES = [
    "t-shirt", "trouser", "pullover", "dress", "coat", "sandal", "shirt", "sneaker", "bag",
    "ankle-boot",
]  # fmt: skip


def read_split(idx_directory: Path, prefix: str) -> tuple[np.ndarray, np.ndarray]:
    """Return (images, labels) from the IDX files whose names start with `prefix`."""
    images = gzip.decompress((idx_directory / f"{prefix}-images-idx3-ubyte.gz").read_bytes())
    labels = gzip.decompress((idx_directory / f"{prefix}-labels-idx1-ubyte.gz").read_bytes())
    return (
        np.frombuffer(images, np.uint8, offset=16).reshape(-1, 28, 28),
        np.frombuffer(labels, np.uint8, offset=8),
    )


def main(idx_directory: Path) -> None:
    arrays = {"classes": np.array(CLASSES)}
    for split, prefix, images_per_class in [("train", "train", 400), ("test", "t10k", 100)]:
        images, labels = read_split(idx_directory, prefix)
        indices = np.concatenate(
            [np.flatnonzero(labels == label)[:images_per_class] for label in range(10)]
        )
        arrays[split], arrays[f"{split}_labels"] = images[indices], labels[indices]
    np.savez_compressed(ROOT / "edgenas/data/sample/fashion-mnist.npz", **arrays)
    # Each class's last test image, which is not in the sample.
    for name in ["trouser", "sneaker", "bag"]:
        image = images[labels == CLASSES.index(name)][-1]
        Image.fromarray(image).save(ROOT / f"examples/images/{name}.png")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
