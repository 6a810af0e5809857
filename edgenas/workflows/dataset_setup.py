"""Creating, storing and verifying a run's splits."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from edgenas.core.errors import EdgenasError
from edgenas.core.files import write_json
from edgenas.core.progress import ProgressReporter
from edgenas.core.records import ImageSize
from edgenas.data.cache import ImageCache
from edgenas.data.groups import find_shared_groups
from edgenas.data.leaks import find_label_conflicts, find_overlaps, remove_leaks
from edgenas.data.listing import Listing
from edgenas.data.named import DATASET_NAMES
from edgenas.data.path_resolver import ImagePathResolver
from edgenas.data.sizes import get_typical_size
from edgenas.data.sources import get_image_root, open_image_source
from edgenas.data.splits import Dataset, Split, split_dataset
from edgenas.runs.directory import DATASET_NAME, GENOTYPE_NAME, RunDirectory
from edgenas.tasks.spec import TaskSpec
from edgenas.workflows.settings import TrainSettings

_EXISTENCE_CHECK_COUNT = 100
_LEAK_EFFECT = "That inflates the held-out scores."


class NewDatasetInfo(NamedTuple):
    """What a new run knows of its images before it decodes them."""

    listing: Listing
    typical_size: ImageSize


def create_dataset(
    listing: Listing, settings: TrainSettings, progress: ProgressReporter
) -> tuple[Dataset, NewDatasetInfo]:
    """Split `listing`. The splits are provisional until `finalize_splits` has seen the pixels."""
    for warning in listing.warnings:
        progress.show_warning(warning)
    if groups := find_shared_groups(listing):
        progress.show_warning(
            f"{len(groups):,} group(s) have images in more than one of your splits, such as "
            f"{groups[0]!r}. {_LEAK_EFFECT}"
        )
    dataset = split_dataset(listing, settings.seed, settings.max_images)
    return dataset, NewDatasetInfo(listing, get_typical_size(dataset))


def finalize_splits(
    dataset: Dataset,
    listing: Listing,
    images: ImageCache,
    settings: TrainSettings,
    progress: ProgressReporter,
) -> tuple[Dataset, dict[str, int]]:
    """Move near-duplicates into one split, and warn of the leaks that remain.

    Returns the final dataset and, by split, the count of images with a near-duplicate in another.
    """
    dataset, homogeneous_classes = remove_leaks(
        dataset, listing, images.copies, images.near_copies, settings.seed, settings.max_images
    )
    images.set_splits(dataset)
    if homogeneous_classes:
        subject = "Most"
        if len(dataset.classes) > 1:
            count, example = len(homogeneous_classes), homogeneous_classes[0]
            subject = f"In {count:,} class(es), such as {example!r}, most"
        progress.show_warning(
            f"{subject} images look alike, so only exact copies are kept in one split. If they "
            "are frames of videos, that inflates the held-out scores: give each video a "
            "subdirectory or a group."
        )
    # A published dataset's splits are not the user's to change.
    overlaps = [] if dataset.root in DATASET_NAMES else find_overlaps(dataset, images.near_copies)
    for split, count, (path, other_path) in overlaps:
        if split in listing.splits or not homogeneous_classes:
            progress.show_warning(
                f"{count:,} of your {split} images have a copy or a near-copy in another split, "
                f"such as {path!r} in {other_path!r}. {_LEAK_EFFECT}"
            )
    if conflicts := find_label_conflicts(dataset, images.copies):
        progress.show_warning(
            f"{len(conflicts):,} image(s) appear under two labels, such as "
            f"{conflicts[0][0]!r} and {conflicts[0][1]!r}. One of each pair is wrong."
        )
    for name, held_out in ("validation", dataset.val), ("test", dataset.test):
        if missing := sorted(set(dataset.train.labels) - set(held_out.labels)):
            progress.show_warning(
                f"{len(missing):,} class(es) have no {name} images, so the {name} score does not "
                f"cover them, such as {dataset.classes[missing[0]]!r}."
            )
    return dataset, {split: count for split, count, _ in overlaps}


def save_dataset(
    directory: RunDirectory, dataset: Dataset, spec: TaskSpec, checksums: Sequence[int | None]
) -> None:
    stored = dataset.model_dump(exclude={"annotations"}) | {"checksums": checksums}
    if spec.annotations_key:
        stored[spec.annotations_key] = dataset.annotations
    write_json(directory.path / DATASET_NAME, stored, indent=None)


def load_dataset(directory: RunDirectory, spec: TaskSpec, source: str, option: str) -> Dataset:
    """Return the run's splits, with the images at `source`. `option` sets `source`, for errors."""
    stored = directory.read_json(DATASET_NAME)
    stored["annotations"] = stored[spec.annotations_key] if spec.annotations_key else {}
    dataset = Dataset(**{name: stored[name] for name in Dataset.model_fields.keys() & stored})
    if dataset.root in DATASET_NAMES:
        if source != dataset.root:
            raise EdgenasError(
                f"This run used the {dataset.root} data, so it takes no other {option}."
            )
        return dataset
    root = get_image_root(source)
    if dataset.annotations and root != dataset.root and Path(root).is_dir():
        dataset = _resolve_moved_paths(dataset, root)
    paths = dataset.train.paths[:_EXISTENCE_CHECK_COUNT]
    if root in DATASET_NAMES or not open_image_source(root).get_file_stamps(paths).any():
        raise EdgenasError(
            f"The run's images are not in {root}. If they have moved, pass their directory as "
            f"{option}. {_suggest_new_run(directory, spec)}"
        )
    return dataset.model_copy(update={"root": root})


def require_same_files(dataset: Dataset, listing: Listing, source: str) -> None:
    """Raise if `listing`, which was just read from `source`, differs from the run's dataset."""
    listed_labels = {
        path: label
        for paths_by_label in listing.splits.values()
        for label, paths in paths_by_label.items()
        for path in paths
    }
    labels = {
        path: dataset.classes[label]
        for split in (dataset.train, dataset.val, dataset.test)
        for path, label in zip(split.paths, split.labels, strict=True)
    }
    if removed := sorted(labels.keys() - listed_labels):
        change = f"{len(removed):,} were removed or renamed, such as {removed[0]!r}"
    elif changed := [path for path, label in labels.items() if listed_labels[path] != label]:
        change = f"{len(changed):,} have another label, such as {changed[0]!r}"
    elif len(listed_labels) > dataset.listed_images:
        change = f"{len(listed_labels) - dataset.listed_images:,} were added"
        if len(labels) == dataset.listed_images:  # otherwise an unused image may not be new
            change += f", such as {min(listed_labels.keys() - labels)!r}"
    else:
        return
    raise EdgenasError(
        f"The images in {source} have changed since the run began: {change}. "
        "Restore them to resume, or start a new run."
    )


def require_same_pixels(
    directory: RunDirectory, dataset: Dataset, spec: TaskSpec, checksums: Sequence[int | None]
) -> None:
    """Raise if a training or validation image has changed, since scores would not compare."""
    paths = dataset.train.paths + dataset.val.paths
    rows = zip(paths, directory.read_json(DATASET_NAME)["checksums"], checksums, strict=True)
    if changed := [path for path, stored, current in rows if stored != current]:
        raise EdgenasError(
            f"{len(changed):,} image(s) in {dataset.root} have changed since the run began, such "
            f"as {changed[0]!r}: their checksums differ from those in {DATASET_NAME}. Restore the "
            f"files to continue this run. {_suggest_new_run(directory, spec)}"
        )


def _resolve_moved_paths(dataset: Dataset, root: str) -> Dataset:
    """Find each image by name at any depth under `root`, as for a file of annotations."""
    resolver, location = ImagePathResolver(root), DATASET_NAME
    new_paths = {
        path: resolver.resolve_path(path, location)
        or resolver.resolve_path(Path(path).name, location)
        or path
        for path in dataset.annotations
    }
    splits = {
        name: Split(paths=[new_paths[path] for path in split.paths], labels=split.labels)
        for name, split in dataset
        if isinstance(split, Split)
    }
    annotations = {new_paths[path]: value for path, value in dataset.annotations.items()}
    return dataset.model_copy(update={**splits, "annotations": annotations})


def _suggest_new_run(directory: RunDirectory, spec: TaskSpec) -> str:
    genotype_path = directory.path / GENOTYPE_NAME
    if genotype_path.exists():
        return f"To train on other images, use `edgenas {spec.train_command} {genotype_path}`."
    return "For other images, start a new run."
