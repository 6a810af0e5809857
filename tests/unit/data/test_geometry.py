"""A box on an original image must cover the same content after every step of the data path.

The oracle is a white rectangle on black, which is located again in the resulting pixels.
"""

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw

from edgenas.data.augmentation import Augmentation, augment_images
from edgenas.data.cache import ImageCache
from edgenas.data.decoding import decode_all
from edgenas.data.splits import Dataset, Split
from edgenas.runner.images import decode_image, preprocess_image
from tests.support.datasets import create_exif
from tests.support.memory import create_host_guard

INPUT_SIZE = (96, 128)
# Above the gray of letterbox padding and of augmentation's fill.
WHITE_THRESHOLD = 140
# What a camera applies to the upright image when it stores the file, by EXIF orientation.
STORAGE_TRANSPOSES = {
    1: None,
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_90,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_270,
}
# The first is decoded at full scale, and the others as drafts whose sides are rounded up.
ORIGINAL_SIZES = [(301, 203), (1027, 2201), (2051, 1101)]

pytestmark = pytest.mark.parametrize("resize_mode", ["stretch", "letterbox"])


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    root, annotations = tmp_path_factory.mktemp("boxes"), {}
    for height, width in ORIGINAL_SIZES:
        left, top, right, bottom = box = [width // 20, height // 2, width // 3, 9 * height // 10]
        upright = Image.new("L", (width, height))
        ImageDraw.Draw(upright).rectangle((left, top, right - 1, bottom - 1), fill=255)
        for orientation, transpose in STORAGE_TRANSPOSES.items():
            path = f"{height}-{orientation}.jpg"
            stored = upright if transpose is None else upright.transpose(transpose)
            stored.save(root / path, exif=create_exif(orientation))
            annotations[path] = {"box": box, "size": [height, width]}
    assert decode_image(root / "2051-6.jpg").size == (551, 1026)
    paths = list(annotations)
    train, val = (Split(paths=part, labels=[0] * len(part)) for part in (paths[1:], paths[:1]))
    return Dataset(
        root=str(root),
        classes=["all"],
        train=train,
        val=val,
        test=Split(paths=[], labels=[]),
        listed_images=len(paths),
        annotations=annotations,
    )


def load_examples(dataset, resize_mode):
    cache = ImageCache(dataset, [INPUT_SIZE], create_host_guard(), resize_mode=resize_mode)
    return cache.get_train_examples(INPUT_SIZE)


def compute_input_boxes(examples):
    transforms = examples.get_transforms(np.arange(len(examples)))
    return np.array(
        [
            transform.map_boxes_to_input(np.array(annotation["box"]))
            for transform, annotation in zip(transforms, examples.targets.annotations, strict=True)
        ]
    )


def find_white_boxes(images):
    boxes = []
    for image in images:
        rows, columns = np.nonzero(image[..., 0] > WHITE_THRESHOLD)
        boxes.append([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1])
    return np.array(boxes)


def test_box_matches_pixels_after_preprocessing(dataset, resize_mode):
    examples = load_examples(dataset, resize_mode)
    expected_sizes = [annotation["size"] for annotation in examples.targets.annotations]
    assert examples.original_sizes.tolist() == expected_sizes
    actual = find_white_boxes(examples.pixels[examples.rows])
    assert actual == pytest.approx(compute_input_boxes(examples), abs=0.7)


def test_cache_decode_all_and_runner_agree(dataset, resize_mode):
    examples, paths = (
        load_examples(dataset, resize_mode).select(slice(5, None, 8)),
        dataset.train.paths[5::8],
    )
    pixels, transforms = examples.pixels[examples.rows], examples.get_transforms(slice(None))
    sizes = [(8, 8), INPUT_SIZE]
    (chunk,) = decode_all(dataset.root, paths, sizes, create_host_guard(), resize_mode=resize_mode)
    assert np.array_equal(chunk.pixels[1], pixels) and chunk.get_transforms(1) == transforms
    for path, expected_pixels, expected_transform in zip(paths, pixels, transforms, strict=True):
        actual, transform = preprocess_image(f"{dataset.root}/{path}", INPUT_SIZE, resize_mode)
        assert np.array_equal(actual, expected_pixels) and transform == expected_transform


@pytest.mark.parametrize("zoom", [0, 0.2])
def test_box_matches_pixels_after_augmentation(dataset, resize_mode, zoom):
    examples = load_examples(dataset, resize_mode)
    pixels = examples.pixels[examples.rows]
    augmentation, rng = Augmentation(shift=1 / 8, mirror=True, zoom=zoom), np.random.default_rng(0)
    params = augmentation.sample(len(examples), INPUT_SIZE, rng, reflect_borders=False)
    augmented = augment_images(torch.from_numpy(pixels), torch.from_numpy(params.indices))
    actual = find_white_boxes(augmented.numpy())
    # A zoom rounds each edge to the nearest pixel, and a shift or a mirror is exact.
    from_pixels = params.transform_boxes(find_white_boxes(pixels)[:, None])[:, 0]
    assert actual == pytest.approx(from_pixels, abs=0.501 if zoom else 0)
    from_annotations = params.transform_boxes(compute_input_boxes(examples)[:, None])[:, 0]
    assert actual == pytest.approx(from_annotations, abs=1.4 if zoom else 0.7)
