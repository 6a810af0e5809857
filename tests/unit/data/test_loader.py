import numpy as np
import pytest
import torch

from edgenas import EdgenasError
from edgenas.data.loader import BatchLoader, BatchSampler
from edgenas.data.pixels import Examples, PixelFile
from edgenas.data.targets import Targets
from tests.support.datasets import RANDOM_IMAGES
from tests.support.networks import DEVICES


def create_examples(path, rows):
    RANDOM_IMAGES.tofile(path)
    return Examples(PixelFile(path, (32, 32)), rows, Targets(np.zeros(len(rows), np.int64)))


@pytest.mark.parametrize("device", DEVICES)
def test_load_pixels_gives_same_batch_resident_and_streamed(tmp_path, device):
    examples = create_examples(tmp_path / "pixels", np.arange(1, 12))
    loader, indices = BatchLoader(torch.device(device)), np.array([5, 6, 7, 0, 10, 7, 8])
    loader.keep_resident(examples, max_bytes=examples.pixels.nbytes - 1)
    assert not loader.is_resident(examples)
    streamed = loader.load_pixels(examples, indices)
    assert np.array_equal(streamed.cpu(), RANDOM_IMAGES[indices + 1])
    loader.keep_resident(examples, max_bytes=examples.pixels.nbytes)
    examples.pixels.path.unlink()
    torch.testing.assert_close(loader.load_pixels(examples, indices), streamed)
    loader.release()
    assert not loader.is_resident(examples)


def test_keep_resident_rejects_file_with_missing_rows(tmp_path):
    examples = create_examples(tmp_path / "pixels", np.arange(len(RANDOM_IMAGES) + 1))
    with pytest.raises(EdgenasError, match="is truncated"):
        BatchLoader(torch.device("cpu")).keep_resident(examples, max_bytes=2**20)


def test_batch_sampler_yields_every_index_once_per_epoch():
    order = np.concatenate([BatchSampler(10, 4, seed=0).get_indices(step) for step in range(5)])
    assert sorted(order[:10]) == sorted(order[10:]) == list(range(10))
