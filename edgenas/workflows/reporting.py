"""Writing a run's HTML report."""

from pathlib import Path

from edgenas.core.errors import EdgenasError
from edgenas.report.html.page import render_html
from edgenas.runner.atomic_write import write_atomically
from edgenas.runs.directory import PAGE_NAME, RunDirectory
from edgenas.runs.event_log import read_events_file


def write_run_page(directory: RunDirectory, page_path: Path | None = None) -> Path:
    """Write the page to `page_path`, or else into the run. Returns its path."""
    data, created = directory.header["request"]["data"], directory.header["created"]
    origin = f"{Path(data).name}, {created.partition('T')[0]}"
    name = directory.path.resolve().name
    content = render_html(directory.log.read(), name, directory.path, origin)
    return _write_page(page_path or directory.path / PAGE_NAME, content)


def write_events_page(events_path: Path, page_path: Path | None = None) -> Path:
    """Write the page of a copied event log to `page_path`, or else to ./NAME.report.html."""
    events = read_events_file(events_path)
    try:
        content = render_html(events, events_path.name, None)
    except (ArithmeticError, AssertionError, LookupError, TypeError, ValueError) as error:
        reason = str(error).partition("\n")[0]
        raise EdgenasError(
            f"{events_path} lacks events or fields that a run's events.jsonl has "
            f"({type(error).__name__}: {reason})."
        ) from error
    return _write_page(page_path or Path(f"{events_path.stem}.report.html"), content)


def _write_page(path: Path, content: bytes) -> Path:
    try:
        write_atomically(path, content)
    except PermissionError as error:
        raise EdgenasError(
            f"{path} cannot be written. Name another path with `edgenas report --out`."
        ) from error
    return path
