"""The content of a report, independent of the renderer. All strings are plain text."""

from collections.abc import Sequence
from typing import NamedTuple

Row = tuple[str, str]
"""A name and its formatted value."""


class Section(NamedTuple):
    """A titled table."""

    title: str
    rows: Sequence[Sequence[str]]
    header: Sequence[str] = ()
    """Empty if each row is a name and a value."""
    note: str = ""


class Matrix(NamedTuple):
    """Counts by pair of labels. The page shades each cell by its fraction of the row's total."""

    title: str
    labels: Sequence[str]
    """The names of both the rows and the columns."""
    counts: Sequence[Sequence[int]]
    """Each row may have one extra column, for all the labels that are not listed."""
    row_axis: str
    column_axis: str
    diagonal_name: str
    """The name of the last column, which shows the diagonal's fraction of each row."""
    note: str = ""

    @property
    def has_other_column(self) -> bool:
        return any(len(row) > len(self.labels) for row in self.counts)

    def format_diagonal(self, index: int) -> str:
        """Return the fraction of row `index` that is on the diagonal."""
        total = sum(self.counts[index])
        return f"{self.counts[index][index] / total:.0%}" if total else "n/a"

    def to_section(self) -> Section:
        """Return the matrix as a plain table, for the terminal and Markdown."""
        columns = [*self.labels, "all others"] if self.has_other_column else self.labels
        header = (f"{self.row_axis} / {self.column_axis}", *columns, self.diagonal_name)
        rows = [
            (label, *(f"{count:,}" for count in self.counts[index]), self.format_diagonal(index))
            for index, label in enumerate(self.labels)
        ]
        return Section(self.title, rows, header, self.note)


class Tile(NamedTuple):
    """A headline value at the top of the page."""

    name: str
    value: str
    note: str
    bar_fraction: float | None = None
    """The filled fraction of a bar under the value. None for no bar."""
