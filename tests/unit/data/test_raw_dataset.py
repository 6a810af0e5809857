import shutil

import numpy as np
import pytest
from PIL import Image

from edgenas import EdgenasError
from edgenas.data.decoding import decode_all
from edgenas.data.raw_dataset import write_raw_dataset
from tests.support.datasets import create_exif, load_class_dataset
from tests.support.memory import create_host_guard

SIZE = (20, 24)


@pytest.fixture
def dataset(tmp_path):
    rng = np.random.default_rng(0)
    for index in range(20):
        (directory := tmp_path / "data" / "ab"[index % 2]).mkdir(parents=True, exist_ok=True)
        pixels = rng.integers(0, 256, (*rng.integers(3, 90, 2), 3), np.uint8)
        Image.fromarray(pixels).save(directory / f"{index}.jpg", exif=create_exif(1 + index % 8))
    (tmp_path / "raw").mkdir()
    dataset = load_class_dataset(tmp_path / "data")
    annotations = {path: [path] for split in dataset.splits.values() for path in split.paths}
    return dataset.model_copy(update={"annotations": annotations})


@pytest.mark.parametrize("resize_mode", ["stretch", "letterbox"])
def test_raw_dataset_decodes_like_originals(dataset, tmp_path, resize_mode):
    corrupt_path, guard = dataset.train.paths[1], create_host_guard()
    (tmp_path / "data" / corrupt_path).write_text("not an image")
    raw, unreadable = write_raw_dataset(tmp_path / "raw", dataset, SIZE, resize_mode, guard)
    assert list(unreadable) == [corrupt_path]
    received_root = str(shutil.move(raw.root, tmp_path / "received"))
    for split, raw_split in zip(dataset.splits.values(), raw.splits.values(), strict=True):
        (expected,) = decode_all(dataset.root, split.paths, [SIZE], guard, None, resize_mode)
        (actual,) = decode_all(received_root, raw_split.paths, [SIZE], guard, None, resize_mode)
        assert np.array_equal(actual.pixels[0], expected.pixels[0])
        assert actual.get_transforms() == expected.get_transforms()
        readable = np.flatnonzero([path != corrupt_path for path in split.paths])
        expected_targets = dataset.get_targets(split).select(readable)
        assert raw_split.labels == expected_targets.labels.tolist()
        assert raw.get_targets(raw_split).annotations == expected_targets.annotations


def test_write_raw_dataset_rejects_split_without_readable_images(dataset, tmp_path):
    for path in dataset.test.paths:
        (tmp_path / "data" / path).unlink()
    with pytest.raises(EdgenasError, match="No test image can be read"):
        write_raw_dataset(tmp_path / "raw", dataset, SIZE, "stretch", create_host_guard())
