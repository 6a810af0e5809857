"""Executing a search or a training. A new command and a resumed one take the same path."""

import contextlib
import errno
import shlex
from collections.abc import Iterator
from pathlib import Path

from edgenas import __version__
from edgenas.core.clock import Clock
from edgenas.core.errors import ClusterConnectionError, DeviceStateError, EdgenasError
from edgenas.core.options import PathLike
from edgenas.core.progress import print_warning
from edgenas.core.records import MeasurementConditions
from edgenas.device.detection import detect_machine
from edgenas.device.guard import InsufficientMemoryError
from edgenas.device.profiles import require_matching_profile
from edgenas.report.console import ConsoleProgress
from edgenas.runs.directory import RunDirectory
from edgenas.runs.events import FIRST_COMMAND, StoppedEvent
from edgenas.runs.journal import Journal
from edgenas.tasks.registry import get_spec_type, load_spec
from edgenas.workflows.dataset_setup import create_dataset, load_dataset, require_same_files
from edgenas.workflows.executors import create_executor
from edgenas.workflows.reporting import write_run_page
from edgenas.workflows.settings import Request


def start_run(request: Request, out: PathLike | None, clock: Clock, quiet: bool) -> Journal:
    """Create a run at `out` and execute `request` in it."""
    header = {"version": __version__, "request": request.model_dump(mode="json")}
    with RunDirectory.create(None if out is None else Path(out).expanduser(), header) as directory:
        journal = Journal(directory)
        execute_request(request, journal, clock, quiet)
        return journal


def execute_request(request: Request, journal: Journal, clock: Clock, quiet: bool) -> None:
    """Do the work of `request` that `journal` does not yet record. The caller holds the lock."""
    state, machine, spec_type = journal.state, detect_machine(), get_spec_type(request.task)
    if request.cluster is None:
        require_matching_profile(request.profile, machine)
    clock.limit_s = request.settings.time
    clock.set_elapsed_time(journal.elapsed_s or clock.elapsed_s)
    with (
        _record_stop(request, journal, clock),
        ConsoleProgress(lambda: clock.remaining_s, quiet=quiet) as progress,
    ):
        new_dataset, required_conditions = None, None
        if state.start is None:
            progress.start_stage("Listing images")
            listing = spec_type.list_images(request.data, request.task_fields)
            dataset, new_dataset = create_dataset(listing, request.settings, progress)
        else:
            spec, is_resume = load_spec(state.start), journal.command == FIRST_COMMAND
            option = spec.image_directory_option if is_resume else "--data"
            dataset = load_dataset(journal.directory, spec, request.data, option)
            # The run stores its annotations, so later edits to their file do not affect it.
            if is_resume and not dataset.annotations:
                listing = spec.list_images(request.data, request.task_fields)
                require_same_files(dataset, listing, request.data)
            if is_resume and request.measures_latency:
                required_conditions = state.conditions
        with create_executor(request, state, machine, clock, progress) as (executor, guard):
            if required_conditions:
                _require_same_conditions(required_conditions, executor.conditions)
            # These import torch.
            from edgenas.workflows.context import CommandInputs
            from edgenas.workflows.stages import run_stages

            run_stages(
                CommandInputs(
                    request=request,
                    journal=journal,
                    dataset=dataset,
                    new_dataset=new_dataset,
                    executor=executor,
                    host_guard=guard,
                    clock=clock,
                    progress=progress,
                    on_event=progress.show_event,
                )
            )
            write_run_page(journal.directory)


def _require_same_conditions(stored: MeasurementConditions, current: MeasurementConditions) -> None:
    changes = [
        f"{name.replace('_', ' ')} was {value} and is now {getattr(current, name)}"
        for name, value in stored
        if value != getattr(current, name)
    ]
    if changes:
        raise EdgenasError(
            f"This run's latencies cannot be compared with those measured here: the "
            f"{'; the '.join(changes)}. Restore those conditions, or start a new run."
        )


@contextlib.contextmanager
def _record_stop(request: Request, journal: Journal, clock: Clock) -> Iterator[None]:
    """On an exception or a signal, record a `stopped` event and name the command that resumes."""
    name: str = request.name
    if request.architecture is not None:
        name = get_spec_type(request.task).train_command
    command = f"`edgenas {name} --resume {shlex.quote(str(journal.directory.path))}`"
    initial_event_count = len(journal.events)
    try:
        yield
    except BaseException as error:
        if len(journal.events) > initial_event_count:
            with contextlib.suppress(OSError):
                journal.append(StoppedEvent(reason=type(error).__name__), clock.elapsed_s)
        if not isinstance(error, Exception):
            if journal.events or journal.command == FIRST_COMMAND:
                print_warning(f"Stopped. {command} continues from here.")
        elif journal.events and isinstance(error, InsufficientMemoryError):
            raise EdgenasError(f"{error} With more memory, {command} continues.") from error
        elif journal.events and isinstance(error, DeviceStateError | ClusterConnectionError):
            raise EdgenasError(f"{error} Then {command} continues.") from error
        elif journal.events and isinstance(error, OSError):
            problem = "The disk is full" if error.errno == errno.ENOSPC else error
            raise EdgenasError(f"{problem}. Once that is fixed, {command} continues.") from error
        raise
