"""Data leakage through duplicate images: removal from sampled splits, detection in the user's."""

from collections import Counter, defaultdict
from collections.abc import Container, Iterable
from typing import NamedTuple

from scipy.cluster.hierarchy import DisjointSet

from edgenas.data.listing import SPLIT_NAMES, Listing
from edgenas.data.splits import Dataset, split_dataset

PathSets = list[list[str]]
# A class with a larger group, or with fewer groups, cannot fill three splits.
_MAX_GROUP_FRACTION, _MIN_GROUP_COUNT = 0.7, 3


class Overlap(NamedTuple):
    """The images of `split` that have a copy or near-copy in an earlier one of SPLIT_NAMES."""

    split: str
    image_count: int
    """The number of those images."""
    example: tuple[str, str]
    """The path of one of those images, and the path of its copy."""


class LeakRemovalResult(NamedTuple):
    dataset: Dataset
    homogeneous_classes: list[str]
    """The classes whose images are too similar to be grouped by near-copies, such as those of a
    fixed camera. In these classes, only exact copies stay in one split."""


def remove_leaks(
    dataset: Dataset,
    listing: Listing,
    copies: PathSets,
    near_copies: PathSets,
    seed: int,
    max_images: int | None,
) -> LeakRemovalResult:
    """Split the images of `dataset` again, with every set of copies or near-copies in one split.

    The validation and test splits that `listing` defines keep their images.
    """
    used = Listing(listing.root, {}, annotations=dataset.annotations)
    for split_name, split in dataset.splits.items():
        listed_split = split_name if split_name in listing.splits else "train"
        for path, label in zip(split.paths, split.labels, strict=True):
            used.add_image(listed_split, dataset.classes[label], path)
    class_by_path = {path: name for name, paths in used.splits["train"].items() for path in paths}
    copies = _restrict_sets(copies, class_by_path)
    near_copies = _restrict_sets(near_copies, class_by_path)
    if len(listing.splits) == len(SPLIT_NAMES) or not near_copies:
        return LeakRemovalResult(dataset, [])

    paths_by_group = defaultdict(list)
    for path in class_by_path.keys() & listing.groups.keys():
        paths_by_group[listing.groups[path]].append(path)
    required_sets = [*paths_by_group.values(), *copies]
    homogeneous = _find_unsplittable_classes(class_by_path, required_sets + near_copies)
    homogeneous -= _find_unsplittable_classes(class_by_path, required_sets)
    other_paths = {path for path, name in class_by_path.items() if name not in homogeneous}
    used.groups = _merge_sets(required_sets + _restrict_sets(near_copies, other_paths))
    new_dataset = split_dataset(used, seed, max_images)
    new_dataset = new_dataset.model_copy(update={"listed_images": dataset.listed_images})
    return LeakRemovalResult(new_dataset, sorted(homogeneous))


def find_overlaps(dataset: Dataset, near_copies: PathSets) -> list[Overlap]:
    """Return an Overlap for every split that has near-copies of an earlier split's images."""
    split_index_by_path = {
        path: index for index, split in enumerate(dataset.splits.values()) for path in split.paths
    }
    pairs_by_split = defaultdict(list)
    for paths in _restrict_sets(near_copies, split_index_by_path):
        earliest = min(paths, key=split_index_by_path.__getitem__)
        for path in paths:
            if split_index_by_path[path] > split_index_by_path[earliest]:
                pairs_by_split[SPLIT_NAMES[split_index_by_path[path]]].append((path, earliest))
    return [Overlap(split, len(pairs), pairs[0]) for split, pairs in pairs_by_split.items()]


def find_label_conflicts(dataset: Dataset, copies: PathSets) -> PathSets:
    """Return one path per label for every set of copies that has more than one label."""
    label_by_path = {
        path: label
        for split in dataset.splits.values()
        for path, label in zip(split.paths, split.labels, strict=True)
    }
    conflicts = []
    for paths in _restrict_sets(copies, label_by_path):
        path_by_label = {label_by_path[path]: path for path in paths}
        if len(path_by_label) > 1:
            conflicts.append(list(path_by_label.values()))
    return conflicts


def _restrict_sets(path_sets: PathSets, allowed_paths: Container[str]) -> PathSets:
    """Return the intersections with `allowed_paths` that have at least two paths."""
    intersections = ([path for path in paths if path in allowed_paths] for paths in path_sets)
    return [paths for paths in intersections if len(paths) > 1]


def _merge_sets(path_sets: Iterable[list[str]]) -> dict[str, str]:
    """Merge the sets that intersect, and return the name of every path's merged set."""
    merged = DisjointSet()
    for paths in path_sets:
        for path in paths:
            merged.add(path)
            merged.merge(paths[0], path)
    return {path: merged[path] for path in merged}


def _find_unsplittable_classes(class_by_path: dict[str, str], path_sets: PathSets) -> set[str]:
    """Return the classes that cannot fill three splits if every set must stay in one split."""
    group_sizes = Counter(
        (class_by_path[path], group) for path, group in _merge_sets(path_sets).items()
    )
    class_sizes = Counter(class_by_path.values())
    group_counts, unsplittable = class_sizes.copy(), set()
    for (name, _), group_size in group_sizes.items():
        group_counts[name] -= group_size - 1
        if group_size > _MAX_GROUP_FRACTION * class_sizes[name]:
            unsplittable.add(name)
    return unsplittable | {name for name, count in group_counts.items() if count < _MIN_GROUP_COUNT}
