from collections import Counter

import pytest

from edgenas import EdgenasError
from edgenas.data.splits import split_dataset
from edgenas.tasks.classification.source import list_class_images
from tests.support.datasets import create_empty_files, load_class_dataset, write_class_images


def test_split_directories_define_splits(tmp_path):
    split_directories = ("Train", "valid", "TEST")
    for directory in split_directories:
        write_class_images(tmp_path / directory, per_class=3)
    for name in (".DS_Store", "._0.png", "Thumbs.db"):
        (tmp_path / "Train/red" / name).write_text("not an image")
    dataset = load_class_dataset(tmp_path)
    assert dataset.classes == ["blue", "green", "red"]
    for split, directory in zip(dataset.splits.values(), split_directories, strict=True):
        assert Counter(path.split("/")[0] for path in split.paths) == {directory: 9}


def test_listing_accepts_unicode_nesting_and_mixed_case(tmp_path):
    class_by_path = {
        "Training/猫/2024/march/a.JPG": "猫",
        "Training/cafe\u0301/b.Png": "café",
        "Training/كلب/c d.JPEG": "كلب",
        "validation/café/e.jpg": "café",
        "test/猫/f.TIFF": "猫",
    }
    ignored_paths = ["__MACOSX/Training/猫/._a.JPG", "test/猫/Thumbs.db", "notes.txt"]
    create_empty_files(tmp_path, [*class_by_path, *ignored_paths])
    dataset = load_class_dataset(tmp_path)
    splits = dataset.splits.values()
    assert [len(split.paths) for split in splits] == [3, 1, 1]
    pairs = (pair for split in splits for pair in zip(split.paths, split.labels, strict=True))
    assert {path: dataset.classes[label] for path, label in pairs} == class_by_path


def test_class_may_be_named_train(tmp_path):
    write_class_images(tmp_path, 5, classes={"train": (0, 0, 0), "bus": (9, 9, 9)})
    assert load_class_dataset(tmp_path).classes == ["bus", "train"]


@pytest.mark.parametrize(
    ("paths", "message"),
    [
        ([], "contains no images"),
        (["a.png"], "no class to train on"),
        (["cat/a.png", "cat/b.png"], "only one class, 'cat'"),
        (["cat/a.png", "dog/a.png"], "too few images"),
        (["train/cat/a.png", "train/dog/a.png", "test/Dog/a.png"], "'Dog' has test images but no"),
        (["train/cat/a.png", "train/dog/a.png", "extra/a.png"], "beside 'extra'"),
        (["test/cat/a.png", "test/dog/a.png"], "no class to train on"),
        (["two\nlines/a.png", "dog/a.png"], "not one line"),
    ],
)
def test_invalid_layout_raises_specific_error(tmp_path, paths, message):
    create_empty_files(tmp_path, paths)
    with pytest.raises(EdgenasError, match=message):
        load_class_dataset(tmp_path)


def test_listing_skips_symlink_cycle(tmp_path):
    write_class_images(tmp_path, 2)
    (tmp_path / "red/loop").symlink_to(tmp_path)
    assert len(list_class_images(str(tmp_path)).list_paths()) == 6


@pytest.mark.parametrize("clip_count", [1, 2, 8])
def test_subdirectories_become_groups_if_there_are_enough(tmp_path, clip_count):
    clips = [f"{name}/clip{index}" for name in "ab" for index in range(clip_count)]
    create_empty_files(tmp_path, [f"{clip}/{frame}.png" for clip in clips for frame in range(10)])
    listing = list_class_images(str(tmp_path))
    dataset = split_dataset(listing, 0)
    train_clips, test_clips = (
        {path.rpartition("/")[0] for path in split.paths} for split in (dataset.train, dataset.test)
    )
    assert train_clips.isdisjoint(test_clips) == (clip_count == 8)
    assert len(listing.warnings) == (1 if clip_count == 2 else 0)
