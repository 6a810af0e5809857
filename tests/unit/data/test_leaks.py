import numpy as np
import pytest
from PIL import Image, ImageEnhance

from edgenas.data.cache import ImageCache
from edgenas.data.leaks import find_overlaps, remove_leaks
from edgenas.data.splits import split_dataset
from edgenas.tasks.classification.source import list_class_images
from tests.support.memory import create_host_guard


def create_scene(seed, size=(96, 64)):
    """Return a random image that is smooth like a photograph."""
    coarse = np.random.default_rng(seed).integers(40, 200, (5, 7, 3), np.uint8)
    return Image.fromarray(coarse).resize(size, Image.Resampling.BICUBIC)


def save_image(image, path, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, **options)


def split_without_leaks(root, seed=0, max_images=None):
    listing = list_class_images(str(root))
    dataset = split_dataset(listing, seed, max_images)
    cache = ImageCache(dataset, [(16, 24)], create_host_guard())
    return cache, remove_leaks(dataset, listing, cache.copies, cache.near_copies, seed, max_images)


def list_scenes_by_split(dataset, get_scene):
    return [{get_scene(path) for path in split.paths} for split in dataset.splits.values()]


@pytest.mark.parametrize(("seed", "max_images"), [(0, None), (1, None), (2, 100)])
def test_remove_leaks_keeps_edited_copies_with_their_original(tmp_path, seed, max_images):
    for index in range(40):
        image, directory = create_scene(index), tmp_path / "ab"[index % 2]
        save_image(image, directory / f"original-{index}.png")
        save_image(image, directory / f"copy-{index}.png")
        save_image(image.resize((60, 40)), directory / f"small-{index}.jpg", quality=60)
        save_image(ImageEnhance.Brightness(image).enhance(1.15), directory / f"bright-{index}.png")
    cache, (dataset, homogeneous_classes) = split_without_leaks(tmp_path, seed, max_images)
    scenes = list_scenes_by_split(dataset, lambda path: path.split("-")[1].split(".")[0])
    assert sum(map(len, scenes)) == len(set.union(*scenes)) and all(scenes)
    assert not homogeneous_classes and not find_overlaps(dataset, cache.near_copies)
    if max_images is None:
        assert [len(paths) for paths in cache.near_copies] == [4] * 40
        assert [len(paths) for paths in cache.copies] == [2] * 40
    else:
        assert len(dataset.train.paths + dataset.val.paths) <= max_images


def test_remove_leaks_groups_video_frames_transitively(tmp_path):
    for clip in range(12):
        panorama = create_scene(clip, (240, 64))
        for step in range(14):
            frame = panorama.crop((5 * step, 0, 5 * step + 120, 64))
            save_image(frame, tmp_path / "ab"[clip % 2] / f"frame{14 * clip + step}.png")
    cache, (dataset, _) = split_without_leaks(tmp_path)
    assert [len(paths) for paths in cache.near_copies] == [14] * 12
    scenes = list_scenes_by_split(dataset, lambda path: int(path[7:-4]) // 14)
    assert sum(map(len, scenes)) == 12


def test_remove_leaks_splits_homogeneous_classes_by_image(tmp_path):
    for index in range(60):
        pixels = np.array(create_scene(0))
        pixels[10:12, index // 2 : index // 2 + 2] = 255 * (index % 2)
        save_image(Image.fromarray(pixels), tmp_path / "ab"[index % 2] / f"{index}.png")
    _, (dataset, homogeneous_classes) = split_without_leaks(tmp_path)
    assert homogeneous_classes == ["a", "b"]
    assert all(set(split.labels) == {0, 1} for split in dataset.splits.values())
