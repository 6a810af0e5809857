"""`edgenas report`."""

from pathlib import Path

from edgenas.core.errors import EdgenasError
from edgenas.core.options import PathLike
from edgenas.runs.directory import RunDirectory
from edgenas.workflows.reporting import write_events_page, write_run_page


def write_report(run: PathLike | None = None, *, out: PathLike | None = None) -> Path:
    """Write a run's page, whether or not the run has finished, and return the page's path.

    `run` defaults to the latest, and `out` to report.html inside it. `run` may also be a file of
    events, whose page goes in the working directory as NAME.report.html.
    """
    page_path = None if out is None else Path(out).expanduser()
    if page_path and (page_path.suffix.lower() not in (".html", ".htm") or page_path.is_dir()):
        raise EdgenasError(
            f"--out names the page's file, such as report.html, and not {page_path}."
        )
    if page_path and not page_path.parent.is_dir():
        raise EdgenasError(f"There is no directory {page_path.parent} to write the page in.")
    if run is not None and (events_path := Path(run).expanduser()).is_file():
        return write_events_page(events_path, page_path)
    return write_run_page(RunDirectory.find(run), page_path)
