import numpy as np
import pytest
import torch

from edgenas.data.augmentation import Augmentation, augment_images

SIZE = (8, 16)
FILL_VALUE = 128


@pytest.mark.parametrize("reflect_borders", [True, False])
def test_augment_images_gives_padded_shifts_or_their_mirrors(reflect_borders):
    pixels = np.random.default_rng(1).integers(0, 256, (64, *SIZE, 3), np.uint8)
    augmentation = Augmentation(shift=1 / 8, mirror=True)
    params = augmentation.sample(64, SIZE, np.random.default_rng(0), reflect_borders)
    augmented = augment_images(torch.from_numpy(pixels), torch.from_numpy(params.indices))
    padding = {"mode": "reflect"} if reflect_borders else {"constant_values": FILL_VALUE}
    matches = set()
    for original, result in zip(pixels, augmented.numpy(), strict=True):
        padded = np.pad(original, [(1, 1), (2, 2), (0, 0)], **padding)
        (match,) = [
            (top, left, step)
            for top in range(3)
            for left in range(5)
            for step in (1, -1)
            if np.array_equal(result, padded[top : top + 8, left : left + 16][:, ::step])
        ]
        matches.add(match)
    assert len(matches) > 20


@pytest.mark.parametrize("reflect_borders", [True, False])
def test_erase_fills_one_patch_per_image(reflect_borders):
    params = Augmentation(erase=1 / 2).sample(20, SIZE, np.random.default_rng(0), reflect_borders)
    pixels = torch.zeros((20, *SIZE, 3), dtype=torch.uint8)
    for image in augment_images(pixels, torch.from_numpy(params.indices)):
        rows, columns, _ = image.nonzero().T
        patch = image[rows.min() : rows.max() + 1, columns.min() : columns.max() + 1]
        assert (patch == FILL_VALUE).all() and 2 <= patch.shape[0] <= 4 <= patch.shape[1] <= 8


def test_transform_boxes_gives_zero_area_outside_image_and_for_padding():
    params = Augmentation(shift=1 / 2).sample(64, SIZE, np.random.default_rng(0), False)
    pixels = torch.zeros((64, *SIZE, 3), dtype=torch.uint8)
    pixels[:, :2, :3] = 255
    boxes = params.transform_boxes(np.tile([[0, 0, 3, 2], [0, 0, 0, 0]], (64, 1, 1)))
    areas = (boxes[..., 2:] - boxes[..., :2]).prod(axis=-1)
    augmented = augment_images(pixels, torch.from_numpy(params.indices))
    assert areas[:, 0].tolist() == (augmented[..., 0] == 255).sum(dim=(1, 2)).tolist()
    assert {0, 6} < set(areas[:, 0]) and not areas[:, 1].any()
    assert params.transform_boxes(np.zeros((64, 0, 4))).shape == (64, 0, 4)
