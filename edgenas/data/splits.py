"""Seeded train, validation and test splits, stratified by class."""

from typing import Any

import numpy as np

from edgenas.core.errors import EdgenasError
from edgenas.core.records import Record
from edgenas.data.groups import sample_groups
from edgenas.data.listing import SPLIT_NAMES, ImagesByClass, Listing
from edgenas.data.targets import Targets

_HELD_OUT_FRACTION = 0.15
_MAX_TEST_IMAGES = 10_000
# Every candidate is evaluated on all validation images, and more barely lower the standard error.
_MAX_VALIDATION_IMAGES = 4_000


class Split(Record):
    """Image paths and their indices into `Dataset.classes`, sorted by class."""

    paths: list[str]
    labels: list[int]

    def subsample(self, max_count: int) -> "Split":
        """Return at most `max_count` images at a constant stride, which is a stratified sample."""
        stride = -(-len(self.paths) // max_count)
        return Split(paths=self.paths[::stride], labels=self.labels[::stride])


class Dataset(Record):
    """The assignment of images to splits. A run stores it, so that its test split never changes."""

    root: str
    classes: list[str]
    train: Split
    val: Split
    test: Split
    listed_images: int
    """The number of images in the listing, including those that no split uses."""
    annotations: dict[str, Any] = {}  # noqa: RUF012 - pydantic copies the default
    """The task's JSON value for every path, or empty if the labels are the targets."""

    @property
    def splits(self) -> dict[str, Split]:
        return {"train": self.train, "val": self.val, "test": self.test}

    def get_targets(self, split: Split) -> Targets:
        """Return the targets of the images in `split`, in the order of `split.paths`."""
        annotations = [self.annotations[path] for path in split.paths] if self.annotations else ()
        return Targets(np.array(split.labels, np.int64), annotations)


def split_dataset(listing: Listing, seed: int, max_images: int | None = None) -> Dataset:
    """Keep the splits of `listing`, and sample the missing ones from its training images.

    `max_images` limits the training images before a missing validation split is sampled from them.
    """
    rng = np.random.default_rng(seed)
    classes = sorted(listing.splits["train"])
    train, val, test = (listing.splits.get(name) for name in SPLIT_NAMES)
    assert train is not None
    if test is None:
        test, train = _sample_held_out(
            train, listing.groups, _MAX_TEST_IMAGES, rng, min_remaining=1 if val else 2
        )
    if max_images is not None and _count_images(train) > max_images:
        if max_images < 2 * len(classes):
            raise EdgenasError(
                f"--max-images {max_images} is too few for {len(classes)} classes: "
                f"the minimum is {2 * len(classes)}, which is 2 per class."
            )
        train, _ = _sample_stratified(train, max_images, rng, min_sampled=2, min_remaining=0)
    if val is None:
        val, train = _sample_held_out(
            train, listing.groups, _MAX_VALIDATION_IMAGES, rng, min_remaining=1
        )
    if _count_images(val) > _MAX_VALIDATION_IMAGES:
        val, _ = _sample_stratified(
            val, _MAX_VALIDATION_IMAGES, rng, min_sampled=1, min_remaining=0
        )
    if not _count_images(val) or not _count_images(test):
        raise _create_empty_split_error(listing)
    used_paths = (
        path for images in (train, val, test) for paths in images.values() for path in paths
    )
    annotations = listing.annotations
    return Dataset(
        root=listing.root,
        classes=classes,
        train=_create_split(train, classes),
        val=_create_split(val, classes),
        test=_create_split(test, classes),
        listed_images=len(listing.list_paths()),
        annotations={path: annotations[path] for path in used_paths} if annotations else {},
    )


def _create_empty_split_error(listing: Listing) -> EdgenasError:
    if listing.groups:
        return EdgenasError(
            f"{listing.root} has too few groups of images for validation and test splits: a class "
            "needs at least 3 groups, and copies of an image count as one group. Add more groups."
        )
    return EdgenasError(
        f"{listing.root} has too few images for validation and test splits: a class needs at "
        "least 3 images to be split, and dozens to be learned. Add more images."
    )


def _count_images(images: ImagesByClass) -> int:
    return sum(map(len, images.values()))


def _sample_held_out(
    images: ImagesByClass,
    groups: dict[str, str],
    max_count: int,
    rng: np.random.Generator,
    *,
    min_remaining: int,
) -> tuple[ImagesByClass, ImagesByClass]:
    """Return a held-out split of about `max_count` images at most, and the remaining images."""
    count = min(max_count, round(_HELD_OUT_FRACTION * _count_images(images)))
    if groups:
        return sample_groups(images, groups, count / _count_images(images), rng, min_remaining)
    return _sample_stratified(images, count, rng, min_sampled=1, min_remaining=min_remaining)


def _sample_stratified(
    images: ImagesByClass,
    count: int,
    rng: np.random.Generator,
    *,
    min_sampled: int,
    min_remaining: int,
) -> tuple[ImagesByClass, ImagesByClass]:
    """Return `count` images in the proportions of the classes, and the remaining images.

    Every class contributes at least `min_sampled` images, even if the sum exceeds `count`,
    provided that `min_remaining` of its images remain.
    """
    class_names = sorted(images)
    class_sizes = np.array([len(images[name]) for name in class_names])
    max_quotas = np.maximum(class_sizes - min_remaining, 0)
    min_quotas = np.minimum(min_sampled, max_quotas)
    capacities = max_quotas - min_quotas
    extra_count = np.clip(count - min_quotas.sum(), 0, capacities.sum())
    # Rounding the cumulative sum, not each quota, makes the quotas add up exactly.
    cumulative_extras = np.cumsum(capacities) * extra_count // max(capacities.sum(), 1)
    quotas = min_quotas + np.diff(cumulative_extras, prepend=0)
    sampled, remaining = {}, {}
    for name, quota in zip(class_names, quotas, strict=True):
        shuffled = [images[name][index] for index in rng.permutation(len(images[name]))]
        sampled[name], remaining[name] = sorted(shuffled[:quota]), sorted(shuffled[quota:])
    return sampled, remaining


def _create_split(images: ImagesByClass, classes: list[str]) -> Split:
    return Split(
        paths=[path for name in classes for path in images.get(name, ())],
        labels=[label for label, name in enumerate(classes) for _ in images.get(name, ())],
    )
