"""`--resume`: continuing a stored request, after checking that the options still agree with it."""

from pathlib import Path
from typing import NamedTuple

from edgenas.core.clock import Clock
from edgenas.core.errors import EdgenasError
from edgenas.core.options import PathLike, format_option
from edgenas.core.progress import print_warning
from edgenas.core.records import Architecture
from edgenas.device.profiles import load_profile
from edgenas.execution.cluster.client import resolve_endpoint
from edgenas.runs.directory import RunDirectory
from edgenas.runs.events import FIRST_COMMAND, FinishedEvent
from edgenas.runs.journal import Journal
from edgenas.workflows.lifecycle import execute_request
from edgenas.workflows.reporting import write_run_page
from edgenas.workflows.requests import load_request
from edgenas.workflows.resources import override_profile_precision
from edgenas.workflows.settings import Request, SearchSettings, TrainSettings


class ResumeOptions(NamedTuple):
    """The options that came with --resume. Most may only repeat the run's own values."""

    settings: TrainSettings
    data: PathLike | None
    profile: PathLike | None
    candidate: int | None = None
    architecture: Architecture | None = None
    cluster: str | None = None
    tls: PathLike | None = None


def resume_run(
    run: PathLike | None, out: PathLike | None, options: ResumeOptions, clock: Clock, quiet: bool
) -> Journal:
    """Resume the run's first command if `options` are a search's, and otherwise its last."""
    if len({Path(path).expanduser().resolve() for path in (run, out) if path is not None}) > 1:
        raise EdgenasError("--resume continues in the run's directory, so it takes no other --out.")
    directory = RunDirectory.find(out if run is None else run)
    with directory.lock():
        journal = Journal(directory)
        is_search = isinstance(options.settings, SearchSettings)
        if not is_search and journal.last_command != FIRST_COMMAND:
            journal = Journal(directory, journal.last_command)
        _require_same_options(load_request(journal), options)
        if journal.find(FinishedEvent) and not journal.list_damaged_candidates():
            print_warning(f"{directory.path} had already finished.")
            write_run_page(directory)
            return journal
        request = load_request(journal, options.settings.memory_budget, options.data)
        cluster = resolve_endpoint(options.cluster, options.tls, request.cluster)
        execute_request(request.model_copy(update={"cluster": cluster}), journal, clock, quiet)
        return journal


def require_unchanged(option: str, stored: object, provided: object) -> None:
    """Raise if `option` was provided with a value other than the run's."""
    if provided not in (None, "auto", stored):
        raise _create_change_error(option, "none" if stored is None else stored, provided)


def _require_same_options(request: Request, options: ResumeOptions) -> None:
    precision = request.profile.latency.precision
    stored = request.settings.model_dump() | {"precision": precision}
    provided = options.settings.model_dump(exclude_unset=True, exclude={"memory_budget"})
    for name, value in provided.items():
        require_unchanged(format_option(name), stored.get(name), value)
    require_unchanged("--candidate", request.candidate, options.candidate)
    # A cluster's profile is the target's reading of it, which may differ from this machine's.
    is_target_profile = request.cluster and options.profile == request.profile.name
    if options.profile is not None and options.profile != "auto" and not is_target_profile:
        profile = override_profile_precision(load_profile(options.profile), precision)
        if profile != request.profile:
            stored_profile = f"{request.profile.name} with its values at that time"
            raise _create_change_error("--profile", stored_profile, profile.name)
    if options.architecture not in (None, request.architecture):
        raise _create_change_error("The network", "another architecture", "this one")


def _create_change_error(option: str, stored: object, provided: object) -> EdgenasError:
    return EdgenasError(
        f"{option} cannot change on a resume: the run has {stored}, not {provided}. "
        "Omit it, or start a new run."
    )
