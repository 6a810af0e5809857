"""Renders sections in a terminal or as Markdown. No text is ever interpreted as markup."""

import re
from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from edgenas.core.sections import Matrix, Section
from edgenas.runner.text import escape_unprintable

_REDIRECTED_WIDTH = 120


def print_sections(sections: Iterable[Section | Matrix]) -> None:
    """Print `sections` on stdout."""
    console = Console()
    if not console.is_terminal:
        console.width = _REDIRECTED_WIDTH
    for section in map(_convert_to_section, sections):
        table = Table(box=box.SIMPLE_HEAD, show_header=bool(section.header), show_edge=False)
        for name in section.header:
            table.add_column(Text(escape_unprintable(name)))
        for row in section.rows:
            table.add_row(*(Text(escape_unprintable(cell), overflow="fold") for cell in row))
        console.print(Text(escape_unprintable(section.title), "bold"), table)
        if section.note:
            console.print(Text(escape_unprintable(section.note), "dim"))
        console.print()


def render_markdown(sections: Iterable[Section | Matrix]) -> str:
    """Return `sections` as a Markdown document."""
    lines = ["# edgenas report", ""]
    for section in map(_convert_to_section, sections):
        header = section.header or ("Name", "Value")
        lines += [f"## {_escape_markdown(section.title)}", ""]
        lines += [_format_markdown_row(header), "|" + "---|" * len(header)]
        lines += [*map(_format_markdown_row, section.rows), ""]
        if section.note:
            lines += [_escape_markdown(section.note), ""]
    return "\n".join(lines)


def _convert_to_section(section: Section | Matrix) -> Section:
    return section.to_section() if isinstance(section, Matrix) else section


def _format_markdown_row(cells: Sequence[str]) -> str:
    return f"| {' | '.join(map(_escape_markdown, cells))} |"


def _escape_markdown(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|~&$])", r"\\\1", escape_unprintable(text))
