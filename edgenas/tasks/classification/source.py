"""Listing a classifier's images from class directories, a label table or an array dataset."""

import unicodedata
from pathlib import Path

from edgenas.core.errors import EdgenasError
from edgenas.core.files import read_user_text
from edgenas.data.array_dataset import ArrayDataset
from edgenas.data.listing import Listing, parse_split_name
from edgenas.data.path_resolver import ImagePathResolver
from edgenas.data.sources import LAYOUT_HINT, open_image_source
from edgenas.tasks.classification.class_directories import list_class_directories
from edgenas.tasks.classification.label_table import Row, read_rows

MAX_CLASSES = 50_000
_MAX_TABLE_MIB = 512
_MAX_MISSING_FRACTION = 0.01
# Unicode's control characters, surrogates, line separators and paragraph separators.
_INVALID_NAME_CATEGORIES = {"Cc", "Cs", "Zl", "Zp"}


def list_class_images(source: str) -> Listing:
    """List the images of `source`, a result of `resolve_root`, and validate its classes."""
    if isinstance(image_source := open_image_source(source), ArrayDataset):
        listing = image_source.list_images()
    elif Path(source).is_file():
        listing = _list_label_table(Path(source))
    else:
        listing = list_class_directories(source)
    _validate_classes(listing, source)
    return listing


def _list_label_table(table: Path) -> Listing:
    text = read_user_text(table, "label table", _MAX_TABLE_MIB)
    try:
        return _parse_label_table(str(table.parent), text)
    except EdgenasError as error:
        raise EdgenasError(f"Cannot use {table}: {error}") from error


def _parse_label_table(root: str, text: str) -> Listing:
    resolver = ImagePathResolver(root)
    row_by_path: dict[str, Row] = {}
    missing_rows, unlabeled_paths = list[Row](), list[str]()
    for row in read_rows(text):
        # A spreadsheet displays non-breaking spaces and line breaks like ordinary spaces.
        row = row._replace(label=unicodedata.normalize("NFC", " ".join(row.label.split())))
        if not row.label:
            unlabeled_paths.append(row.path)
        elif (path := resolver.resolve_path(row.path, f"line {row.line_number}")) is None:
            missing_rows.append(row)
        else:
            first = row_by_path.setdefault(path, row)
            if (first.label, first.split, first.group) != (row.label, row.split, row.group):
                raise EdgenasError(
                    f"lines {first.line_number} and {row.line_number} disagree about the label, "
                    f"split or group of {path!r}. Remove one of the two lines."
                )
    if len(missing_rows) > _MAX_MISSING_FRACTION * (len(missing_rows) + len(row_by_path)):
        raise EdgenasError(
            f"{len(missing_rows):,} listed image(s) do not exist, which is over "
            f"{_MAX_MISSING_FRACTION:.0%} (first: {missing_rows[0].path!r}, on line "
            f"{missing_rows[0].line_number}). Paths must be relative to {root}."
        )
    listing = _create_listing(root, row_by_path)
    listing.warn_skipped(unlabeled_paths, "without a label")
    listing.warn_skipped([row.path for row in missing_rows], "whose file does not exist")
    return listing


def _create_listing(root: str, row_by_path: dict[str, Row]) -> Listing:
    listing = Listing(root, {})
    row_by_lowercase_label: dict[str, Row] = {}
    for path, row in sorted(row_by_path.items()):
        first = row_by_lowercase_label.setdefault(row.label.lower(), row)
        if first.label != row.label and len(row.label) > 1:  # "a" and "A" may be distinct classes
            raise EdgenasError(
                f"line {first.line_number} has the label {first.label!r}, and line "
                f"{row.line_number} {row.label!r}, which differs only in case. Use one spelling "
                "or, if they are two classes, rename one."
            )
        listing.add_image(parse_split_name(row.split, f"line {row.line_number}"), row.label, path)
        if row.group:
            listing.groups[path] = row.group
    return listing


def _validate_classes(listing: Listing, source: str) -> None:
    classes = listing.splits.get("train", {})
    if len(classes) < 2:
        actual = f"only one class, {next(iter(classes))!r}" if classes else "no class to train on"
        raise EdgenasError(f"{source} has {actual}; at least two are required. {LAYOUT_HINT}")
    if len(classes) > MAX_CLASSES:
        raise EdgenasError(
            f"{source} has {len(classes):,} classes; the limit is {MAX_CLASSES:,}. {LAYOUT_HINT}"
        )
    for split, images in listing.splits.items():
        for name in images:
            if name not in classes:
                raise EdgenasError(
                    f"The class {name!r} has {split} images but no training images in "
                    f"{source}. Check its spelling."
                )
            if not name or _INVALID_NAME_CATEGORIES & set(map(unicodedata.category, name)):
                raise EdgenasError(f"The class name {name!r} is not one line of text. Rename it.")
