from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from edgenas.data.listing import Listing
from edgenas.data.splits import split_dataset


def create_listing(*class_sizes):
    images = {
        f"c{label}": [f"c{label}/{index}" for index in range(size)]
        for label, size in enumerate(class_sizes)
    }
    return Listing("/", {"train": images})


@given(st.lists(st.integers(3, 300), min_size=2, max_size=8), st.integers(0, 100))
def test_split_dataset_is_stratified_disjoint_and_complete(class_sizes, seed):
    splits = split_dataset(create_listing(*class_sizes), seed).splits.values()
    paths = [path for split in splits for path in split.paths]
    assert len(paths) == len(set(paths)) == sum(class_sizes)
    for split in splits:
        class_names = [path.split("/")[0] for path in split.paths]
        assert class_names == [f"c{label}" for label in split.labels]
        for label, size in enumerate(class_sizes):
            expected = pytest.approx(size * len(split.paths) / len(paths), abs=2 + len(class_sizes))
            assert 1 <= split.labels.count(label) == expected


def test_split_dataset_depends_only_on_seed():
    first, repeated, other = (split_dataset(create_listing(50, 70), seed) for seed in (1, 1, 2))
    assert first == repeated != other


def test_max_images_limits_train_and_val_but_not_test():
    limited, full = (split_dataset(create_listing(500, 100), 0, limit) for limit in (120, None))
    label_counts = Counter(limited.train.labels + limited.val.labels)
    assert label_counts == pytest.approx({0: 100, 1: 20}, abs=2)
    assert len(limited.train.paths + limited.val.paths) == 120
    assert limited.test == full.test


def test_get_targets_follows_path_order():
    listing = create_listing(20, 20)
    assert not (dataset := split_dataset(listing, 0)).get_targets(dataset.val).annotations
    listing.annotations = {path: {"path": path} for path in listing.list_paths()}
    dataset = split_dataset(listing, 0)
    split = dataset.train.subsample(10)
    targets = dataset.get_targets(split)
    assert len(targets) <= 10 and targets.labels.tolist() == split.labels
    assert targets.annotations == [{"path": path} for path in split.paths]
