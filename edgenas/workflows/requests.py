"""Reading the requests that a run has stored."""

from edgenas.core.options import PathLike
from edgenas.data.sources import resolve_root
from edgenas.runs.directory import RunDirectory
from edgenas.runs.events import Event, ResumeEvent, TrainEvent
from edgenas.runs.journal import Journal
from edgenas.tasks.registry import migrate_request
from edgenas.workflows.settings import Request


def load_first_request(directory: RunDirectory) -> Request:
    """Return the request that created the run."""
    return _parse_latest_request(directory, [])


def load_request(
    journal: Journal, memory_budget: int | None = None, data: PathLike | None = None
) -> Request:
    """Return the latest request of the journal's command.

    The memory budget and the images' location belong to the run: each is the argument if it is
    provided, and otherwise the value that any command was last given.
    """
    request = _parse_latest_request(journal.directory, journal.events)
    latest = _parse_latest_request(journal.directory, journal.all_events)
    budget = {"memory_budget": memory_budget or latest.settings.memory_budget}
    settings = request.settings.model_copy(update=budget)
    root = latest.data if data is None else resolve_root(data)
    return request.model_copy(update={"settings": settings, "data": root})


def _parse_latest_request(directory: RunDirectory, events: list[Event]) -> Request:
    requests = (e.request for e in reversed(events) if isinstance(e, TrainEvent | ResumeEvent))
    return Request(**migrate_request(next(requests, directory.header["request"])))
