"""Identifying the columns of an annotation table by its header."""

import re
from collections.abc import Mapping

from edgenas.core.errors import EdgenasError

# By column role. A pattern must match a whole header cell, in lower case and without punctuation.
HEADER_PATTERNS = {
    "path": r"(image|img|photo|picture|file|relative|rel|full)?(file)?(path|name|id)?s?",
    "split": r"(data)?(split|set|subset|partition)",
    "group": r"(group|clip|video|sequence)(name|id)?",
}


def match_columns(header: list[str], patterns: Mapping[str, str]) -> dict[str, list[int]]:
    """Return, for every role in `patterns`, the indices of the `header` cells that match."""
    names = [re.sub(r"[\W_]", "", cell.lower()) for cell in header]
    return {
        role: [index for index, name in enumerate(names) if name and re.fullmatch(pattern, name)]
        for role, pattern in patterns.items()
    }


def require_unique_columns(matches: dict[str, list[int]], header: list[str]) -> dict[str, int]:
    """Return the column of every role that has a match. Raise EdgenasError if one has several."""
    for role, columns in matches.items():
        if len(columns) > 1:
            names = " or ".join(repr(header[index]) for index in columns[:5] if index < len(header))
            raise EdgenasError(
                f"the {role} column could be {names}. Keep only one, and name it {role}."
            )
    return {role: columns[0] for role, columns in matches.items() if columns}
