"""Synthetic images of one bright rectangle on noise."""

import json

import numpy as np
from PIL import Image

from tests.support.datasets import create_exif
from tests.support.localization.spec import ANNOTATIONS_NAME

_SIZES = ((32, 32), (24, 40), (40, 24), (32, 32), (20, 32))
# A JPEG this much larger is decoded at a reduced scale, while its box stays in original pixels.
_LARGE_SCALE, _LARGE_IMAGE_COUNT = 48, 3
# The transposition that stores an upright image under each EXIF orientation.
_TRANSPOSITIONS = {
    3: Image.Transpose.ROTATE_180,
    6: Image.Transpose.ROTATE_90,
    8: Image.Transpose.ROTATE_270,
}


def write_box_images(root, image_count=240):
    """Write images of mixed sizes, of which half are EXIF-rotated JPEGs, and return `root`.

    The annotations file maps each name to x1, y1, x2, y2 in the pixels of the upright image.
    """
    rng, boxes = np.random.default_rng(0), {}
    root.mkdir(parents=True, exist_ok=True)
    for index in range(image_count):
        size = np.array(_SIZES[index % len(_SIZES)][::-1])
        box_size = rng.integers(size // 4 + 2, size // 2 + 2)
        top_left = rng.integers(size - box_size + 1)
        x1, y1, x2, y2 = box = np.array([*top_left, *top_left + box_size])
        pixels = rng.integers(0, 100, (*size[::-1], 3), np.uint8)
        pixels[y1:y2, x1:x2] += 155
        is_jpeg = index % 2
        scale = _LARGE_SCALE if is_jpeg and index < 2 * _LARGE_IMAGE_COUNT else rng.integers(1, 3)
        image = Image.fromarray(pixels.repeat(scale, axis=0).repeat(scale, axis=1))
        name = f"{index}.jpg" if is_jpeg else f"{index}.png"
        if is_jpeg:
            orientation = list(_TRANSPOSITIONS)[index // 2 % len(_TRANSPOSITIONS)]
            stored = image.transpose(_TRANSPOSITIONS[orientation])
            stored.save(root / name, quality=90, exif=create_exif(orientation))
        else:
            image.save(root / name)
        boxes[name] = (box * scale).tolist()
    (root / ANNOTATIONS_NAME).write_text(json.dumps(boxes))
    return root
