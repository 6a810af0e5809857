"""The `edgenas` command. Commands import their modules when they run, so --help is fast."""

import atexit
import os
import signal
import sys
from collections.abc import Callable
from typing import Annotated

import typer

from edgenas import __version__
from edgenas.cli import caption, cluster, doctor, export, measure, predict, report, search, train
from edgenas.core.clock import mark_process_start
from edgenas.core.errors import EdgenasError
from edgenas.runner.text import format_error

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
for command in (
    search.search,
    train.train,
    export.export,
    predict.predict,
    measure.measure,
    report.report,
    doctor.doctor,
):
    app.command()(command)


def _add_group(name: str, summary: str, *commands: Callable[..., None]) -> None:
    group = typer.Typer(no_args_is_help=True, help=summary)
    for group_command in commands:
        group.command()(group_command)
    app.add_typer(group, name=name)


_add_group(
    "caption", "Train, evaluate and run an image captioner.",
    caption.train, caption.evaluate, caption.predict,
)  # fmt: skip
_add_group(
    "cluster", "Train on several machines, and measure on the target.",
    cluster.certificates, cluster.scheduler, cluster.worker, cluster.status,
)  # fmt: skip


def _show_version(is_requested: bool) -> None:
    if is_requested:
        print(f"edgenas {__version__}")
        raise typer.Exit


@app.callback()
def _handle_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    """Find the most accurate image classifier that meets a latency budget on this device."""


def main() -> None:
    # A class name that the terminal cannot encode must not abort the output.
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        with mark_process_start():
            app(prog_name="edgenas")
    except (EdgenasError, OSError) as error:
        sys.exit(format_error(error))


def _reraise_stop_signal(unraisable: "sys.UnraisableHookArgs") -> None:
    """Raise a signal's exception again if Python discarded it, as it does inside a finalizer."""
    if not isinstance(stop := unraisable.exc_value, SystemExit | KeyboardInterrupt):
        sys.__unraisablehook__(unraisable)
        return

    def raise_again(*_: object) -> None:
        raise stop

    signal.signal(signal.SIGALRM, raise_again)
    signal.setitimer(signal.ITIMER_REAL, 0.05)  # this hook cannot raise it either


def run_as_process() -> None:
    """Run `main` with the signal handlers and the fast exit that only a whole process needs."""
    exit_status = 1

    @atexit.register  # the first to be registered runs last
    def exit_without_destructors() -> None:
        """CUDA's destructors would page in over 100 MiB, which could exceed the memory budget."""
        try:
            sys.stdout.flush()
        except OSError:  # the pipe's reader has exited
            os._exit(1)
        os._exit(exit_status)

    # Raising on SIGTERM lets the command restore the terminal and print how to resume.
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    sys.unraisablehook = _reraise_stop_signal
    try:
        main()
    except SystemExit as stop:
        exit_status = 1 if isinstance(stop.code, str) else stop.code or 0
        raise
