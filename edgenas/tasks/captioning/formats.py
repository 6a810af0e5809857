"""Parsers for caption files: Flickr's text files, tables, and COCO's and Karpathy's JSON."""

import csv
import json
import posixpath
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from edgenas.core.errors import EdgenasError
from edgenas.data.listing import SPLIT_ALIASES
from edgenas.data.table_columns import HEADER_PATTERNS, match_columns, require_unique_columns
from edgenas.runner.images import IMAGE_SUFFIXES

_HEADER_PATTERNS = {
    **HEADER_PATTERNS,
    "caption": r"(image)?(caption|comment|description|sentence|text|raw)s?(text)?\d*",
}
_SUFFIX_PATTERN = f"(?:{'|'.join(map(re.escape, IMAGE_SUFFIXES))})"
_IMAGE_SUFFIX_REGEX = re.compile(rf"{_SUFFIX_PATTERN}\b", re.IGNORECASE)
_IMAGE_CELL_REGEX = re.compile(rf".*{_SUFFIX_PATTERN}(#\d+)?", re.IGNORECASE)
_DELIMITERS = "\t|;, "
_MAX_TITLE_LINES = 10
_HEADER_HINT = "Add a header with the columns image and caption, and optionally split and group."


class Entry(NamedTuple):
    """One caption of one image."""

    location: str
    """The position in the file, such as "line 3", for error messages."""
    path: str
    caption: str
    split: str | None = None
    """None if the file defines no splits."""
    group: str = ""


class _Layout(NamedTuple):
    delimiter: str
    column_by_role: dict[str, int]
    """The path, split and group columns."""
    caption_columns: list[int]
    column_count: int
    header: list[str] | None = None


def read_entries(text: str) -> Iterator[Entry]:
    """Yield the entries of the caption file `text`, detecting its format.

    The message of an EdgenasError is a clause that the caller prefixes with the file name.
    """
    is_json = re.match(r'\s*(\[\s*)?\{\s*["}]', text)
    return _read_json(text) if is_json else _read_table(text)


def _read_json(text: str) -> Iterator[Entry]:
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise EdgenasError(f"the file is not valid JSON: {error}.") from error
    try:
        yield from _read_coco(content) if "annotations" in content else _read_karpathy(content)
    except (KeyError, TypeError, AttributeError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else "a value has a wrong type"
        raise EdgenasError(
            f"the file is not COCO's caption JSON: {cause}. Expected 'images', each with 'id' and "
            "'file_name', and 'annotations', each with 'image_id' and 'caption'."
        ) from error


def _read_coco(content: dict[str, Any]) -> Iterator[Entry]:
    path_by_id: dict[str, str] = {}
    for image in content["images"]:
        path = image["file_name"].strip()
        if (first_path := path_by_id.setdefault(str(image["id"]), path)) != path:
            raise EdgenasError(
                f"{first_path!r} and {path!r} have the same id, {image['id']!r}. "
                "Give every image a unique id."
            )
    for number, annotation in enumerate(content["annotations"], 1):
        location, image_id = f"annotation {number}", annotation["image_id"]
        if str(image_id) not in path_by_id:
            raise EdgenasError(
                f"{location} has the image_id {image_id!r}, which is not in 'images'. "
                "Add the image, or remove the annotation."
            )
        yield Entry(location, path_by_id[str(image_id)], (annotation["caption"] or "").strip())


def _read_karpathy(content: dict[str, Any]) -> Iterator[Entry]:
    """Read Karpathy's format, which holds the splits of Flickr and COCO that papers use."""
    if not any("sentences" in image for image in content["images"]):
        raise KeyError("annotations")
    for number, image in enumerate(content["images"], 1):
        path = posixpath.join(image.get("filepath", ""), image["filename"])
        split = image["split"].replace("restval", "train")
        for sentence in image["sentences"] or [{"raw": ""}]:
            yield Entry(f"image {number}", path, sentence["raw"].strip(), split)


def _read_table(text: str) -> Iterator[Entry]:
    records = list(_split_records(text))
    try:
        leading_records = [record for _, record in records[: _MAX_TITLE_LINES + 1]]
        first_data_index, layout = _detect_layout(leading_records)
        for line_number, record in records[first_data_index:]:
            cells = _split_cells(record, layout.delimiter)
            if cells and cells != layout.header:  # concatenated files repeat the header
                yield from _parse_row(f"line {line_number}", cells, layout)
    except csv.Error as error:
        raise EdgenasError(f"CSV parsing failed: {error}.") from error


def _split_records(text: str) -> Iterator[tuple[int, str]]:
    """Yield the first line number and the text of every record.

    A quoted cell may span lines. Flickr's files contain unbalanced quotes, so a line that names an
    image always starts a new record.
    """
    first_line_number, lines, is_quote_open = 0, list[str](), False
    for line_number, line in enumerate(text.split("\n"), 1):
        if lines and (not is_quote_open or _IMAGE_SUFFIX_REGEX.search(line)):
            yield first_line_number, " ".join(lines)
            lines, is_quote_open = [], False
        if line.strip():
            if not lines:
                first_line_number = line_number
            lines.append(line)
            is_quote_open ^= line.count('"') % 2 == 1
    if lines:
        yield first_line_number, " ".join(lines)


def _split_cells(record: str, delimiter: str) -> list[str]:
    """Return the stripped cells of `record`, without trailing empty cells."""
    reader = csv.reader([record], delimiter=delimiter, skipinitialspace=True)
    cells = [cell.strip() for cell in next(reader)]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _detect_layout(records: list[str]) -> tuple[int, _Layout]:
    """Return the index of the first data record among the leading `records`, and the layout."""
    for index, record in enumerate(records):
        for delimiter in _DELIMITERS:
            cells = _split_cells(record, delimiter)
            if delimiter in record and cells and _IMAGE_CELL_REGEX.fullmatch(cells[0]):
                return index, _infer_layout(cells, delimiter)
            matches = match_columns(cells, _HEADER_PATTERNS)
            if delimiter != " " and matches["path"] and matches["caption"]:
                next_row = _split_cells("".join(records[index + 1 : index + 2]), delimiter)
                return index + 1, _parse_header(cells, matches, next_row, delimiter)
    raise EdgenasError(f"no image column with a caption column was found. {_HEADER_HINT}")


def _parse_header(
    header: list[str], matches: dict[str, list[int]], next_row: list[str], delimiter: str
) -> _Layout:
    caption_columns = matches.pop("caption")
    image_columns = [
        index
        for index in matches["path"]
        if index < len(next_row) and _IMAGE_CELL_REGEX.fullmatch(next_row[index])
    ]
    matches["path"] = image_columns or matches["path"]
    column_by_role = require_unique_columns(matches, header)
    return _Layout(delimiter, column_by_role, caption_columns, len(header), header)


def _infer_layout(cells: list[str], delimiter: str) -> _Layout:
    """Return the layout of a headerless table: image, optional caption number, and caption."""
    if delimiter != " " and any(cell.lower() in SPLIT_ALIASES for cell in cells):
        raise EdgenasError(f"the caption column is ambiguous. {_HEADER_HINT}")
    has_number_column = delimiter != " " and len(cells) > 2 and cells[1].isdigit()
    caption_column = 2 if has_number_column else 1
    return _Layout(delimiter, {"path": 0}, [caption_column], caption_column + 1)


def _parse_row(location: str, cells: list[str], layout: _Layout) -> Iterator[Entry]:
    """Yield an entry per non-empty caption cell, or one with an empty caption if there is none."""
    last_column = layout.column_count - 1
    if len(cells) > layout.column_count:
        if layout.caption_columns != [last_column] or layout.delimiter in "\t|":
            raise EdgenasError(
                f"{location} has more cells than the table's {layout.column_count} columns. Quote "
                f"any caption that contains {layout.delimiter!r}, put every caption on its own "
                "line, or add a header."
            )
        # The extra delimiters are the punctuation of an unquoted caption.
        cells[last_column:] = [f"{layout.delimiter} ".join(cells[last_column:])]
    cells += [""] * (layout.column_count - len(cells))
    fields = {role: cells[index] for role, index in layout.column_by_role.items()}
    path = re.sub(r"#\d+$", "", fields.pop("path"))
    for caption in [cells[index] for index in layout.caption_columns if cells[index]] or [""]:
        yield Entry(location, path, caption, **fields)
