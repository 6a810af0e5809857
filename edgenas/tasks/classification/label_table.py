"""Parser for CSV and TSV tables of image paths and labels, as spreadsheets export them."""

import csv
import io
from collections.abc import Iterator
from itertools import chain, islice
from typing import NamedTuple

from edgenas.core.errors import EdgenasError
from edgenas.data.listing import SPLIT_ALIASES
from edgenas.data.table_columns import HEADER_PATTERNS, match_columns, require_unique_columns
from edgenas.runner.images import IMAGE_SUFFIXES

_HEADER_PATTERNS = {
    "path": HEADER_PATTERNS["path"],
    "label": r"(image)?(label|class|classe|category|categorie|target)(name|id)?s?",
    "split": HEADER_PATTERNS["split"],
    "group": HEADER_PATTERNS["group"],
}
_DELIMITERS = "\t;,"
_MAX_TITLE_ROWS = 10
_HEADER_HINT = "Add a header with the columns path and label, and optionally split and group."


class Row(NamedTuple):
    line_number: int
    path: str
    label: str
    split: str | None = None
    """None if the table has no split column."""
    group: str = ""


class _Layout(NamedTuple):
    first_data_index: int
    """The index of the first data row, among the non-empty rows."""
    column_by_role: dict[str, int]


def read_rows(text: str) -> Iterator[Row]:
    """Yield the data rows of the table `text`, detecting its delimiter, title rows and header.

    The message of an EdgenasError is a clause that the caller prefixes with the file name.
    """
    for delimiter in _DELIMITERS:
        rows = _read_nonempty_rows(text, delimiter)
        leading_rows = list(islice(rows, _MAX_TITLE_ROWS + 2))
        if layout := _detect_layout([cells for _, cells in leading_rows]):
            break
    else:
        raise EdgenasError(f"no image column with a label column was found. {_HEADER_HINT}")
    first_data_index, column_by_role = layout
    header = leading_rows[first_data_index - 1][1] if first_data_index else []
    column_count = max(len(header), 1 + max(column_by_role.values()))
    for line_number, cells in chain(leading_rows[first_data_index:], rows):
        if any(cells[column_count:]):
            raise EdgenasError(
                f"line {line_number} has more cells than the table's {column_count} columns. "
                f"Quote any value that contains {delimiter!r}."
            )
        if cells == header:  # concatenated files repeat the header
            continue
        cells += [""] * (column_count - len(cells))
        yield Row(line_number, **{role: cells[index] for role, index in column_by_role.items()})


def _read_nonempty_rows(text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Yield the line number and the stripped cells of every row that has a non-empty cell."""
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    try:
        for row in reader:
            if any(cells := [cell.strip() for cell in row]):
                yield reader.line_num, cells
    except csv.Error as error:
        raise EdgenasError(f"CSV parsing failed at line {reader.line_num}: {error}.") from error


def _detect_layout(rows: list[list[str]]) -> _Layout | None:
    """Return the layout of the table that starts with `rows`, or None if none is recognized."""
    first_image_index = next(
        (index for index, cells in enumerate(rows) if _find_image_columns(cells)), 0
    )
    for index, cells in enumerate(rows):
        is_title = sum(map(bool, cells)) < 2 or index < first_image_index - 1
        if is_title:
            continue
        if image_columns := _find_image_columns(cells):
            return _Layout(index, _infer_columns(cells, image_columns[0]))
        next_row = rows[index + 1] if index + 1 < len(rows) else []
        if column_by_role := _parse_header(cells, next_row):
            return _Layout(index + 1, column_by_role)
    return None


def _parse_header(header: list[str], next_row: list[str]) -> dict[str, int] | None:
    """Return the column of every role, or None if `header` is not a recognized header."""
    matches = match_columns(header, _HEADER_PATTERNS)
    if not (matches["path"] or matches["label"]):
        return None
    image_columns = _find_image_columns(next_row)
    known_columns = set(chain(image_columns, *matches.values()))
    other_columns = [
        index for index, cell in enumerate(header) if cell and index not in known_columns
    ]
    matches["path"] = image_columns or matches["path"]
    if not (matches["path"] and (matches["label"] or image_columns or len(other_columns) == 1)):
        return None
    matches["label"] = matches["label"] or other_columns
    column_by_role = require_unique_columns(matches, header)
    if "label" not in column_by_role:
        raise EdgenasError(f"the table has no label column. {_HEADER_HINT}")
    return column_by_role


def _infer_columns(cells: list[str], path_column: int) -> dict[str, int]:
    """Return the column of every role from a data row, if the header is missing or unrecognized."""
    other_columns = [index for index, cell in enumerate(cells) if cell and index != path_column]
    split_columns = [index for index in other_columns if cells[index].lower() in SPLIT_ALIASES]
    if len(other_columns) == 1:
        return {"path": path_column, "label": other_columns[0]}
    if len(other_columns) == 2 and len(split_columns) == 1:
        (label_column,) = {*other_columns} - {*split_columns}
        return {"path": path_column, "label": label_column, "split": split_columns[0]}
    raise EdgenasError(f"the label column is ambiguous. {_HEADER_HINT}")


def _find_image_columns(cells: list[str]) -> list[int]:
    return [index for index, cell in enumerate(cells) if cell.lower().endswith(IMAGE_SUFFIXES)]
