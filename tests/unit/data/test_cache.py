import os
import zlib

import numpy as np
import pytest
from PIL import Image

from edgenas import EdgenasError
from edgenas.data import decoding
from edgenas.data.cache import ImageCache
from tests.support.datasets import load_class_dataset, write_class_images
from tests.support.memory import create_host_guard

SIZE = (16, 16)


def resize_with_pillow(path, size):
    return np.asarray(Image.open(path).resize(size[::-1], Image.Resampling.BILINEAR))


@pytest.mark.parametrize("is_parallel", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_cache_matches_pillow_resize(tmp_path, monkeypatch, is_parallel):
    if is_parallel:
        monkeypatch.setattr(decoding, "_CHUNK_FILE_BYTES", 1)
    dataset = load_class_dataset(write_class_images(tmp_path, 20, (20, 30)))
    cache = ImageCache(dataset, [(10, 16), (20, 30)], create_host_guard())
    examples = cache.get_train_examples((10, 16))
    assert examples.labels.tolist() == dataset.train.labels
    assert examples.original_sizes.tolist() == [[20, 30]] * len(examples)
    for pixels, path in zip(examples.pixels[examples.rows], dataset.train.paths, strict=True):
        assert np.array_equal(pixels, resize_with_pillow(tmp_path / path, (10, 16)))


@pytest.mark.parametrize(
    ("sizes", "checksum_size"), [([(18, 24), (10, 16)], (18, 24)), ([(8, 12)], (16, 16))]
)
def test_checksums_cover_largest_stretched_size_including_thumbnail(tmp_path, sizes, checksum_size):
    """Runs store these checksums and compare them on resume, so the definition must not change."""
    dataset = load_class_dataset(write_class_images(tmp_path, 5, (20, 30)))
    assert ImageCache(dataset, sizes, create_host_guard()).checksums == [
        zlib.crc32(resize_with_pillow(tmp_path / path, checksum_size).tobytes())
        for path in dataset.train.paths + dataset.val.paths
    ]


def test_cache_is_rebuilt_only_for_changed_file_or_resize_mode(tmp_path):
    dataset = load_class_dataset(write_class_images(tmp_path, 10))

    def is_rebuilt(resize_mode="stretch"):
        progress_calls = []
        ImageCache(dataset, [SIZE], create_host_guard(), progress_calls.append, resize_mode)
        return bool(progress_calls)

    assert is_rebuilt() and not is_rebuilt()
    assert is_rebuilt("letterbox") and not is_rebuilt("letterbox")
    os.utime(tmp_path / dataset.train.paths[0], (1, 1))
    assert is_rebuilt()


def test_cache_skips_unreadable_images_up_to_limit(tmp_path):
    dataset = load_class_dataset(write_class_images(tmp_path, 50))
    annotations = {path: [path] for split in dataset.splits.values() for path in split.paths}
    dataset = dataset.model_copy(update={"annotations": annotations})
    (tmp_path / dataset.train.paths[0]).write_text("not an image")
    cache = ImageCache(dataset, [SIZE], create_host_guard())
    assert list(cache.unreadable) == dataset.train.paths[:1]
    examples = cache.get_train_examples(SIZE)
    brightest_channel = examples.pixels[examples.rows].mean(axis=(1, 2)).argmax(axis=1)
    assert (2 - brightest_channel).tolist() == examples.labels.tolist() == dataset.train.labels[1:]
    assert cache.train_targets.annotations == [[path] for path in dataset.train.paths[1:]]
    (tmp_path / dataset.train.paths[1]).unlink()
    with pytest.raises(EdgenasError, match="over 1%"):
        ImageCache(dataset, [SIZE], create_host_guard())


def test_letterbox_padding_does_not_make_images_near_copies(tmp_path):
    classes = {"a": (200, 200, 200), "b": (220, 220, 220)}
    dataset = load_class_dataset(write_class_images(tmp_path, 10, (8, 64), classes))
    assert not ImageCache(dataset, [SIZE], create_host_guard(), resize_mode="letterbox").near_copies


def test_cache_rejects_truncated_pixel_file(tmp_path):
    dataset = load_class_dataset(write_class_images(tmp_path, 5))
    path = ImageCache(dataset, [SIZE], create_host_guard()).get_train_examples(SIZE).pixels.path
    os.truncate(path, path.stat().st_size - 1)
    with pytest.raises(EdgenasError, match=f"is truncated.*Delete the directory {path.parent}"):
        ImageCache(dataset, [SIZE], create_host_guard())
