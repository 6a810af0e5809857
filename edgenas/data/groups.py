"""Sampling of splits that keeps each group of images, such as a video's frames, in one split."""

from collections import Counter, defaultdict

import numpy as np

from edgenas.data.listing import ImagesByClass, Listing


def sample_groups(
    images: ImagesByClass,
    groups: dict[str, str],
    fraction: float,
    rng: np.random.Generator,
    min_remaining: int,
) -> tuple[ImagesByClass, ImagesByClass]:
    """Return whole groups that make up about `fraction` of every class, and the remaining images.

    Every class contributes at least one group, provided that `min_remaining` of its groups remain.
    An image whose path is not in `groups` counts as a group of its own.
    """
    ungrouped = {
        name: [path for path in images[name] if path not in groups] for name in sorted(images)
    }
    class_counts_by_group: dict[str, Counter[str]] = defaultdict(Counter)
    for name in ungrouped:
        for path in filter(groups.__contains__, images[name]):
            class_counts_by_group[groups[path]][name] += 1
    remaining_group_counts = Counter(
        name for class_counts in class_counts_by_group.values() for name in class_counts
    )
    remaining_group_counts.update({name: len(paths) for name, paths in ungrouped.items()})
    group_names = list(class_counts_by_group)
    group_names = [group_names[index] for index in rng.permutation(len(group_names))]
    sampled_groups, sampled_paths, sampled_counts = set[str](), set[str](), Counter[str]()

    def try_sample_group(group: str) -> None:
        class_counts = class_counts_by_group[group]
        if all(remaining_group_counts[name] > min_remaining for name in class_counts):
            sampled_groups.add(group)
            sampled_counts.update(class_counts)
            remaining_group_counts.subtract(class_counts.keys())

    def compute_deviation_change(name: str, added_count: int) -> float:
        deficit = fraction * (len(images[name]) - len(ungrouped[name])) - sampled_counts[name]
        return abs(deficit - added_count) - abs(deficit)

    # Sample every group that moves its classes closer to their quotas of grouped images.
    for group in group_names:
        class_counts = class_counts_by_group[group]
        if sum(compute_deviation_change(name, count) for name, count in class_counts.items()) < 0:
            try_sample_group(group)
    # Fill the quotas with ungrouped images.
    for name, paths in ungrouped.items():
        count = max(round(fraction * len(images[name])), 1) - sampled_counts[name]
        count = max(min(count, len(paths), remaining_group_counts[name] - min_remaining), 0)
        sampled_paths.update(paths[index] for index in rng.permutation(len(paths))[:count])
        sampled_counts[name] += count
        remaining_group_counts[name] -= count
    # A class that is still absent contributes its smallest group.
    for group in sorted(group_names, key=lambda group: class_counts_by_group[group].total()):
        if not all(sampled_counts[name] for name in class_counts_by_group[group]):
            try_sample_group(group)

    sampled: ImagesByClass = {name: [] for name in images}
    remaining: ImagesByClass = {name: [] for name in images}
    for name, paths in images.items():
        for path in paths:
            is_sampled = path in sampled_paths or groups.get(path) in sampled_groups
            (sampled if is_sampled else remaining)[name].append(path)
    return sampled, remaining


def find_shared_groups(listing: Listing) -> list[str]:
    """Return the sorted names of the groups that have images in several user-defined splits."""
    splits_by_group = defaultdict(set)
    for split, images in listing.splits.items():
        for path in (path for paths in images.values() for path in paths if path in listing.groups):
            splits_by_group[listing.groups[path]].add(split)
    return sorted(group for group, splits in splits_by_group.items() if len(splits) > 1)
