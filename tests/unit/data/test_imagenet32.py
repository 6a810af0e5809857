import os
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from edgenas import EdgenasError
from edgenas.data.imagenet32 import read_shards
from edgenas.data.sources import open_image_source
from tests.support.datasets import (
    RANDOM_IMAGES,
    RANDOM_PLANAR_IMAGES,
    pickle_as_python_2,
    write_imagenet32,
)


@pytest.mark.filterwarnings("ignore")
def test_python_2_fixture_is_readable_by_numpy():
    content = pickle_as_python_2({"data": RANDOM_PLANAR_IMAGES, "labels": [1000]})
    fields = pickle.loads(content, encoding="latin1")
    assert np.array_equal(fields["data"], RANDOM_PLANAR_IMAGES) and fields["labels"] == [1000]


@pytest.mark.parametrize("file_format", ["py2", 2, 4, 5, "npz"])
def test_imagenet32_reads_every_file_format(tmp_path, file_format):
    source = open_image_source(write_imagenet32(tmp_path, file_format))
    splits = source.list_images().splits
    assert list(splits["train"]) == ["0001", "0002", "1000"]
    assert (len(splits["train"]["1000"]), splits["test"]["0001"][:2]) == (40, ["test/0", "test/3"])
    assert np.array_equal(source.load_image("train/17")[0], RANDOM_IMAGES[5] + np.uint8(50))


def test_imagenet32_rejects_invalid_files_without_running_code(tmp_path):
    class CreatesDirectory:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "created"),)

    root = write_imagenet32(tmp_path, labels=[0, 1, 2] * 4)
    with pytest.raises(EdgenasError, match="'labels' must be integers from 1"):
        open_image_source(root).list_images()
    (tmp_path / "train_data_batch_1").write_bytes(pickle.dumps({"data": CreatesDirectory()}))
    with pytest.raises(EdgenasError, match=r"batch_1 is not.*would run posix\.mkdir"):
        open_image_source(root).list_images()
    assert not (tmp_path / "created").exists()
    (tmp_path / "val_data").unlink()
    with pytest.raises(EdgenasError, match="but not val_data"):
        open_image_source(root)


@given(st.integers(0, 140), st.integers(0, 9), st.binary(max_size=3))
def test_read_shards_parses_or_rejects_corrupt_file(tmp_path_factory, start, length, replacement):
    content = pickle_as_python_2({"data": RANDOM_PLANAR_IMAGES[:1], "labels": [7]})
    file = tmp_path_factory.mktemp("batch") / "val_data"
    file.write_bytes(content[:start] + replacement + content[start + length :])
    try:
        (shard,) = read_shards([file])
    except EdgenasError as error:
        assert "is not a valid ImageNet32 file" in str(error)
    else:
        assert shard.pixels.shape == (1, 32, 32, 3)
