"""Listing a captioner's images and their captions from a caption file."""

import os
from pathlib import Path

from edgenas.core.errors import EdgenasError
from edgenas.core.files import read_user_text
from edgenas.data.listing import Listing, parse_split_name
from edgenas.data.path_resolver import ImagePathResolver
from edgenas.tasks.captioning.formats import Entry, read_entries
from edgenas.tasks.captioning.vocabulary import tokenize_caption

_FILE_SUFFIXES = (".csv", ".json", ".token", ".tsv", ".txt")
_MAX_FILE_MIB = 512
_MAX_CAPTIONS_PER_IMAGE = 1000
_CLASS_NAME = "captioned"


def resolve_captions_path(data: str | os.PathLike[str]) -> str:
    """Return the absolute path for --data: a caption file, or a directory with exactly one."""
    path = Path(data).expanduser()
    if not (os.fspath(data) and path.exists()):
        raise EdgenasError(f"--data {os.fspath(data)!r} does not exist. Pass a caption file.")
    if path.is_dir():
        files = sorted(file for file in path.glob("[!.]*") if file.suffix.lower() in _FILE_SUFFIXES)
        if len(files) != 1:
            names = ", ".join(file.name for file in files[:5])
            contents = names or f"no {', '.join(_FILE_SUFFIXES)} file"
            raise EdgenasError(f"{path} contains {contents}. Pass the caption file as --data.")
        path = files[0]
    return str(path.parent.resolve() / path.name)


def resolve_image_directory(images: str | os.PathLike[str]) -> str:
    """Return the absolute path for --images, which must be a directory."""
    if not (os.fspath(images) and (path := Path(images).expanduser()).is_dir()):
        raise EdgenasError(f"--images {os.fspath(images)!r} is not a directory.")
    return str(path.resolve())


def get_default_image_directory(captions_path: str) -> str:
    """Return the caption file's directory, or its parent if it is COCO's `annotations`."""
    directory = Path(captions_path).parent
    return str(directory.parent if directory.name.lower() == "annotations" else directory)


def list_captions(captions_path: str, root: str) -> Listing:
    """List the images under `root` that the caption file names.

    An image's annotation is the list of its captions, each as space-separated tokens. All images
    are in one class, so the splits are not stratified.
    """
    text = read_user_text(Path(captions_path), "caption file", _MAX_FILE_MIB)
    try:
        return _parse_captions(root, text)
    except EdgenasError as error:
        raise EdgenasError(f"Cannot use {captions_path}: {error}") from error


def _parse_captions(root: str, text: str) -> Listing:
    resolver, listing = ImagePathResolver(root), Listing(root, {})
    resolved_paths: dict[str, str | None] = {}
    first_entry_by_path: dict[str, Entry] = {}
    missing_entries, empty_entries = list[Entry](), list[Entry]()
    for entry in read_entries(text):
        if entry.path not in resolved_paths:
            resolved_paths[entry.path] = resolver.resolve_path(entry.path, entry.location)
            if resolved_paths[entry.path] is None:
                missing_entries.append(entry)
        if not (words := tokenize_caption(entry.caption)):
            empty_entries.append(entry)
        elif path := resolved_paths[entry.path]:
            first = first_entry_by_path.setdefault(path, entry)
            if (first.split, first.group) != (entry.split, entry.group):
                raise EdgenasError(
                    f"{first.location} and {entry.location} put {path!r} in different splits or "
                    "groups. Use the same split and group for all captions of an image."
                )
            listing.annotations.setdefault(path, []).append(" ".join(words))
    if missing_entries:
        raise EdgenasError(
            f"{len(missing_entries):,} of its {len(resolved_paths):,} images are not under {root}: "
            f"{_format_entries(missing_entries)}. Pass their directory as --images, or remove "
            "their captions."
        )
    if empty_entries:
        raise EdgenasError(
            f"{len(empty_entries):,} caption(s) have no words: {_format_entries(empty_entries)}. "
            "Complete or remove them."
        )
    if not resolved_paths:
        raise EdgenasError("the file contains no captions.")
    for path, entry in sorted(first_entry_by_path.items()):
        if (caption_count := len(listing.annotations[path])) > _MAX_CAPTIONS_PER_IMAGE:
            raise EdgenasError(
                f"{path!r} has {caption_count:,} captions; the limit is "
                f"{_MAX_CAPTIONS_PER_IMAGE:,} per image. Remove some of them."
            )
        listing.add_image(parse_split_name(entry.split, entry.location), _CLASS_NAME, path)
        if entry.group:
            listing.groups[path] = entry.group
    return listing


def _format_entries(entries: list[Entry], max_count: int = 5) -> str:
    items = [f"{entry.path!r} ({entry.location})" for entry in entries[:max_count]]
    return ", ".join(items) + (", and more" if len(entries) > max_count else "")
