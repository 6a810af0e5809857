"""Listing the images of a directory that has one subdirectory per class."""

import os

from edgenas.core.errors import EdgenasError
from edgenas.data.listing import SPLIT_ALIASES, SPLIT_NAMES, Listing
from edgenas.data.sources import LAYOUT_HINT
from edgenas.runner.images import IMAGE_SUFFIXES, find_images

_MIN_GROUP_DIRECTORIES = len(SPLIT_NAMES)


def list_class_directories(root: str) -> Listing:
    """List the images in `root`/CLASS or `root`/SPLIT/CLASS, at any depth."""
    prefix_length = len(root.rstrip(os.sep)) + 1
    paths = [path[prefix_length:].replace(os.sep, "/") for path in find_images(root)]
    if not paths:
        raise EdgenasError(f"{root} contains no images ({' '.join(IMAGE_SUFFIXES)}). {LAYOUT_HINT}")
    has_splits = _has_split_directories(root, paths)
    class_depth = 2 if has_splits else 1
    listing, unlabeled_paths = Listing(root, {}), []
    for path in paths:
        directories = path.split("/")[:-1]
        if len(directories) < class_depth:
            unlabeled_paths.append(path)
            continue
        split = SPLIT_ALIASES[directories[0].lower()] if has_splits else "train"
        listing.add_image(split, directories[class_depth - 1], path)
    listing.warn_skipped(unlabeled_paths, "outside the class directories")
    if len(listing.splits) < len(SPLIT_NAMES):
        _group_by_subdirectory(listing, class_depth)
    return listing


def _has_split_directories(root: str, paths: list[str]) -> bool:
    """Distinguish train/cat/1.jpg from a class whose name is "train" or "valid"."""
    top_names = {path.split("/")[0] for path in paths if "/" in path}
    nested_top_names = {path.split("/")[0] for path in paths if path.count("/") > 1}
    split_names = sorted(name for name in nested_top_names if name.lower() in SPLIT_ALIASES)
    other_names = sorted(name for name in top_names if name.lower() not in SPLIT_ALIASES)
    if split_names and other_names:
        raise EdgenasError(
            f"{root} has the split directory {split_names[0]!r} beside {other_names[0]!r}, so the "
            f"class directories are ambiguous. Move or rename one of the two. {LAYOUT_HINT}"
        )
    if split_names:
        return True
    return not other_names and any(name.lower() == "train" for name in top_names)


def _group_by_subdirectory(listing: Listing, class_depth: int) -> None:
    """Make a group of every subdirectory of a training class, which may hold a video's frames.

    The class directories are `class_depth` levels below the root.
    """
    has_warned = False
    for class_name, paths in listing.splits.get("train", {}).items():
        directory_by_path = {
            path: path.rpartition("/")[0] for path in paths if path.count("/") > class_depth
        }
        directory_count = len(set(directory_by_path.values()))
        if directory_count >= _MIN_GROUP_DIRECTORIES:
            listing.groups |= directory_by_path
        elif directory_count > 1 and not has_warned:
            has_warned = True
            listing.warnings.append(
                f"The class {class_name!r} has {directory_count} subdirectories, and keeping each "
                f"in one split needs {_MIN_GROUP_DIRECTORIES}. Such classes are split by file, "
                "which overestimates the accuracy if the files are video frames."
            )
