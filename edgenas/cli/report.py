"""`edgenas report`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import edgenas
from edgenas.runner.text import escape_unprintable

if TYPE_CHECKING:
    from edgenas.api.results import Run


def report(
    run: Annotated[
        str | None,
        typer.Argument(
            metavar="[RUN]",
            help="A run's directory, or a file of its events. Default: the latest run.",
        ),
    ] = None,
    out: Annotated[
        str | None, typer.Option(metavar="FILE", help="For the page. Default: RUN/report.html.")
    ] = None,
    open_browser: Annotated[
        bool, typer.Option("--open", help="Open the page in a browser.")
    ] = False,
) -> None:
    """Write a run's page and show its front, finished or not."""
    page = edgenas.write_report(run, out=out)
    if run is not None and Path(run).expanduser().is_file():
        print(escape_unprintable(f"Report: {page}"))
    else:
        print_run(edgenas.open_run(run), page=page)
    if open_browser:
        import webbrowser

        if not webbrowser.open(page.resolve().as_uri()):
            raise edgenas.EdgenasError(f"No browser was found. Copy {page} to a machine with one.")


def print_run(run: "Run", candidate: int | None = None, page: Path | None = None) -> None:
    """Print a run's tables, its page's path, and the commands that can follow."""
    from edgenas.report.formatting import list_next_commands
    from edgenas.report.render import print_sections
    from edgenas.report.sections import build_run_sections

    state, commands = run.state, list_next_commands(run.path, run.state)
    print_sections(build_run_sections(state))
    lines = [f"Report: {page or run.report_path}"]
    if state.is_search_unfinished:
        lines.append(f"The search has not finished. If it was stopped: {commands['resume_search']}")
    elif state.winner_id is None:
        lines.append(f"Next: {commands['resume_training']}")
    if candidate is not None or state.winner_id is not None:
        export = commands["export"] + ("" if candidate is None else f" --candidate {candidate}")
        if "evaluate" in commands:
            lines += [f"Next: {commands['evaluate']}", f"Then: {export}"]
        else:
            lines.append(f"Next: {export}")
    for line in lines:
        print(escape_unprintable(line))
