import os

import numpy as np
import pytest

from edgenas import EdgenasError
from edgenas.data.pixels import Examples, PixelFile
from edgenas.data.targets import Targets
from edgenas.runner.images import create_transform

PIXELS = np.arange(5 * 2 * 4 * 3, dtype=np.uint8).reshape(5, 2, 4, 3)


def write_pixel_file(path, pixels=PIXELS):
    pixels.tofile(path)
    return PixelFile(path, pixels.shape[1:3], pixels.shape[3], pixels.dtype.name)


@pytest.mark.parametrize("dtype", ["uint8", "float16"])
@pytest.mark.parametrize("rows", [[], [0, 1, 2, 3, 4], [4, 1, 2, 2, 0]])
def test_pixel_file_indexes_like_array(tmp_path, dtype, rows):
    pixels, rows = PIXELS.astype(dtype), np.array(rows, np.int64)
    assert np.array_equal(write_pixel_file(tmp_path / "pixels", pixels)[rows], pixels[rows])


def test_pixel_file_continues_after_partial_read(tmp_path, monkeypatch):
    preadv = os.preadv
    monkeypatch.setattr(
        os, "preadv", lambda fd, buffers, offset: preadv(fd, [buffers[0][:7]], offset)
    )
    assert np.array_equal(write_pixel_file(tmp_path / "pixels")[np.arange(1, 5)], PIXELS[1:])


@pytest.mark.parametrize("missing_bytes", [1, 24, 30])
@pytest.mark.parametrize("rows", [[4], [2, 3, 4]])
def test_pixel_file_raises_when_truncated(tmp_path, missing_bytes, rows):
    pixel_file = write_pixel_file(tmp_path / "pixels")
    os.truncate(pixel_file.path, PIXELS.nbytes - missing_bytes)
    assert np.array_equal(pixel_file[np.arange(3)], PIXELS[:3])
    with pytest.raises(
        EdgenasError, match=f"has {120 - missing_bytes} bytes, and 5 images need 120"
    ):
        pixel_file[np.array(rows)]


@pytest.mark.parametrize("indices", [np.array([0, 2]), slice(None, None, 2)])
def test_select_keeps_rows_targets_and_transforms_aligned(indices):
    targets = Targets(np.array([7, 8, 9]), ["a", "b", "c"])
    original_sizes = np.array([[10, 10], [20, 80], [30, 60]])
    examples = Examples(PIXELS, np.array([4, 0, 3]), targets, original_sizes, "letterbox")
    selected = examples.select(indices)
    assert selected.pixels is PIXELS
    assert (selected.rows.tolist(), selected.labels.tolist()) == ([4, 3], [7, 9])
    assert selected.targets.annotations == ["a", "c"]
    expected = [create_transform(size, (2, 4), "letterbox") for size in [(10, 10), (30, 60)]]
    assert selected.get_transforms(np.arange(2)) == examples.get_transforms(indices) == expected


def test_get_transforms_is_identity_without_original_sizes():
    examples = Examples(PIXELS, np.arange(5), Targets(np.zeros(5, np.int64)))
    assert examples.get_transforms(np.array([1, 3])) == [((2, 4), (1, 1), (0, 0))] * 2
