import pytest

from edgenas.data.sizes import get_typical_size, list_input_sizes
from tests.support.datasets import load_class_dataset, write_class_images


@pytest.mark.parametrize(
    ("size", "expected"),
    [
        ((32, 32), [(16, 16), (24, 24), (32, 32)]),
        ((9, 13), [(9, 13)]),
        ((300, 400), [(48, 64), (72, 96), (96, 128), (120, 160), (168, 224)]),
    ],
)
def test_list_input_sizes_follows_typical_image_size(tmp_path, size, expected):
    dataset = load_class_dataset(write_class_images(tmp_path, 3, size))
    assert list_input_sizes(get_typical_size(dataset)) == expected
