"""The values that the Python API returns."""

from dataclasses import dataclass, field
from pathlib import Path

from edgenas.core.options import PathLike
from edgenas.core.records import Candidate, JsonObject
from edgenas.runs.directory import PAGE_NAME, RunDirectory
from edgenas.runs.journal import Journal
from edgenas.runs.state import RunState
from edgenas.tasks.spec import TaskSpec


@dataclass(frozen=True, repr=False)
class Run:
    """A run's results. It can be passed wherever a run's path can."""

    path: Path
    state: RunState

    @classmethod
    def from_journal(cls, journal: Journal) -> "Run":
        return cls(journal.directory.path, journal.state)

    @property
    def winner(self) -> Candidate:
        return self.state.get_candidate()

    @property
    def front(self) -> list[Candidate]:
        return self.state.compute_front()

    @property
    def candidates(self) -> list[Candidate]:
        return list(self.state.candidates.values())

    @property
    def report_path(self) -> Path:
        return self.path / PAGE_NAME

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r}, candidates={len(self.candidates)})"


@dataclass(frozen=True)
class Bundle:
    """An exported model. It can be passed wherever a bundle's path can."""

    path: Path
    report: JsonObject
    spec: TaskSpec = field(repr=False)

    def __fspath__(self) -> str:
        return str(self.path)


def open_run(run: PathLike | None = None) -> Run:
    """Return a run's results so far. `run` defaults to the latest under the working directory."""
    return Run.from_journal(Journal(RunDirectory.find(run)))
