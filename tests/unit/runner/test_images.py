import numpy as np
import pytest
from PIL import Image

from edgenas.runner.errors import EdgenasError
from edgenas.runner.images import (
    PADDING_VALUE,
    create_transform,
    load_image,
    preprocess_image,
    resize_image,
)

EXIF_ORIENTATION_TAG = 0x0112


def test_preprocess_image_stretches_with_bilinear_interpolation():
    frame = np.random.default_rng(0).integers(256, size=(20, 50, 3), dtype=np.uint8)
    pixels, transform = preprocess_image(frame, (10, 5))
    expected = Image.fromarray(frame).resize((5, 10), Image.Resampling.BILINEAR)
    np.testing.assert_array_equal(pixels, expected)
    assert transform == ((20, 50), (0.5, 0.1), (0, 0))


def test_preprocess_image_applies_bgr_only_to_frames(tmp_path):
    image = Image.new("RGB", (4, 4), (1, 2, 3))
    image.save(tmp_path / "image.png")
    sources = np.asarray(image), image, tmp_path / "image.png"
    colors = [preprocess_image(source, (2, 2), bgr=True)[0][0, 0].tolist() for source in sources]
    assert colors == [[3, 2, 1], [1, 2, 3], [1, 2, 3]]


def test_preprocess_image_rejects_invalid_frames():
    frame = np.zeros((4, 5, 3), np.uint8)
    for invalid in (frame / 255, frame[..., 0], frame.T, frame[:0], None):
        with pytest.raises(EdgenasError, match="A frame must be a uint8 array"):
            preprocess_image(invalid, (4, 4))


@pytest.mark.parametrize("original_size", [(30, 50), (50, 30), (1, 999), (7, 7), (333, 500)])
def test_letterbox_pixels_match_the_transform(original_size):
    frame = np.full((*original_size, 3), 255, np.uint8)
    pixels, transform = preprocess_image(frame, (32, 48), "letterbox")
    (top, left), (height, width) = transform.padding, transform.resized_size
    expected = np.full((32, 48, 3), PADDING_VALUE)
    expected[top : top + height, left : left + width] = 255
    np.testing.assert_array_equal(pixels, expected)
    assert height == 32 or width == 48
    assert (top, left) == ((32 - height) // 2, (48 - width) // 2)


@pytest.mark.parametrize(
    ("resize_mode", "expected"), [("stretch", [1, 4, 10, 16]), ("letterbox", [1, 7, 10, 13])]
)
def test_transform_maps_boxes_to_the_input_and_back(resize_mode, expected):
    transform = create_transform(np.array([100, 200]), (20, 20), resize_mode)
    boxes = np.array([[10, 20, 100, 80]], np.float32)
    mapped = transform.map_boxes_to_input(boxes)
    np.testing.assert_allclose(mapped, [expected], rtol=1e-6)
    np.testing.assert_allclose(transform.map_boxes_to_original(mapped), boxes, rtol=1e-6)
    oversized = np.array([-5, -5, 25, 25], np.float32)
    assert transform.map_boxes_to_original(oversized).tolist() == [0, 0, 200, 100]


@pytest.mark.parametrize("suffix", ["jpg", "png", "tiff"])
@pytest.mark.parametrize(("orientation", "expected"), [(1, (1101, 1303)), (6, (1303, 1101))])
def test_load_image_returns_the_upright_full_resolution_size(
    tmp_path, suffix, orientation, expected
):
    path, exif = tmp_path / f"image.{suffix}", Image.Exif()
    exif[EXIF_ORIENTATION_TAG] = orientation
    Image.new("L", (1303, 1101)).save(path, exif=exif)
    image, original_size = load_image(path)
    assert original_size == expected
    assert (image.height < expected[0]) == (suffix == "jpg"), "only a JPEG has draft decoding"
    pixels, transform = preprocess_image(path, (64, 64), "letterbox")
    assert transform == create_transform(expected, (64, 64), "letterbox")
    np.testing.assert_array_equal(pixels, resize_image(image, (64, 64), "letterbox", expected))
