"""The run directory: a header with the request, an append-only event log, and weights."""

import contextlib
import json
import os
import shutil
import zlib
from collections.abc import Collection, Iterator
from datetime import datetime, timezone
from itertools import count, takewhile
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from edgenas.core.errors import EdgenasError
from edgenas.core.files import write_json
from edgenas.core.progress import print_warning
from edgenas.core.records import JsonObject
from edgenas.runner.atomic_write import PARTIAL_FILE_PATTERN, sync_directory, write_atomically
from edgenas.runner.bundle_source import MANIFEST_NAME
from edgenas.runs.event_log import EventLog

RUN_FORMAT = 2
HEADER_NAME = "edgenas-run.json"
DATASET_NAME = "dataset.json"
GENOTYPE_NAME = "genotype.json"
PAGE_NAME = "report.html"
_LOG_NAME = "events.jsonl"
_LOCK_NAME = ".lock"
_WEIGHTS_NAME = "weights"
_MAX_SEARCH_DEPTH = 3


class RunDirectory:
    """An existing run. Readers need no lock; a writer must hold `lock()`."""

    def __init__(self, path: Path) -> None:
        if not (path / HEADER_NAME).is_file():
            if (path / MANIFEST_NAME).is_file():
                raise EdgenasError(f"{path} is a bundle. Pass the run that it was exported from.")
            problem = "is not a run directory" if path.exists() else "does not exist"
            raise EdgenasError(f"{path} {problem}. `edgenas search` creates a run.")
        self.path = path
        self.header = _read_header(path)
        if self.header["format"] > RUN_FORMAT:
            raise EdgenasError(
                f"A newer edgenas wrote the run {path}: it has format {self.header['format']}, "
                f"and this version reads up to {RUN_FORMAT}. Upgrade to open it."
            )
        self.log = EventLog(path / _LOG_NAME)

    @classmethod
    @contextlib.contextmanager
    def create(cls, path: Path | None, header: JsonObject) -> Iterator["RunDirectory"]:
        """Create and lock a run at `path`, or else at ./runs/DATE-TIME.

        If the context raises before the first event is recorded, the run is removed.
        """
        if path is None:
            timestamp = datetime.now().strftime("%Y%m%d-%H%M%S")
            paths = (Path("runs", f"{timestamp}-{n}" if n else timestamp) for n in count())
            path = next(path for path in paths if not path.exists())
        _require_unused(path)
        new_directories = list(takewhile(lambda part: not part.exists(), (path, *path.parents)))
        path.mkdir(parents=True, exist_ok=True)
        with _acquire_lock(path):
            _require_unused(path)  # another command may have taken the lock first
            try:
                created = datetime.now(timezone.utc).isoformat(timespec="microseconds")
                write_json(path / HEADER_NAME, {"format": RUN_FORMAT, "created": created, **header})
                for directory in new_directories:
                    sync_directory(directory.parent)
                run_directory = cls(path)
                run_directory._remove_partial_files()
                yield run_directory
            except Exception:
                if not EventLog(path / _LOG_NAME).read():
                    _remove_unstarted_run(path, new_directories)
                raise

    @classmethod
    def find(cls, path: str | os.PathLike[str] | None) -> "RunDirectory":
        """Open the run at `path`, or else the newest one under the working directory."""
        if path is not None:
            return cls(Path(path).expanduser())
        creation_times = {}
        for depth in range(_MAX_SEARCH_DEPTH + 1):
            for header_path in Path().glob("[!.]*/" * depth + HEADER_NAME):
                try:
                    creation_times[header_path.parent] = _read_header(header_path.parent)["created"]
                except (EdgenasError, OSError) as error:
                    print_warning(f"Skipping a run in the search for the latest: {error}")
        if not creation_times:
            raise EdgenasError(
                f"There is no run under {Path.cwd()}. Run `edgenas search` first, "
                "or name the run's directory."
            )
        return cls(max(creation_times, key=creation_times.__getitem__))

    @property
    def run_id(self) -> str:
        """Identifies the run in its bundles."""
        return self.header["created"]

    @contextlib.contextmanager
    def lock(self) -> Iterator[None]:
        """Take the write lock, and remove what a crashed writer left incomplete."""
        with _acquire_lock(self.path):
            self._remove_partial_files()
            yield

    def read_json(self, name: str) -> Any:
        return _read_json(self.path / name)

    def save_tensors(self, stem: str, content: bytes) -> str:
        """Store a safetensors file. Returns its name, which is `stem` and its checksum."""
        name = f"{stem}-{_get_checksum_suffix(content)}"
        write_atomically(self.path / _WEIGHTS_NAME / name, content)
        return name

    def read_tensors_if_valid(self, name: str) -> bytes | None:
        """Return a weights file's content, or None if it is missing or fails its checksum."""
        with contextlib.suppress(FileNotFoundError):
            content = (self.path / _WEIGHTS_NAME / Path(name).name).read_bytes()
            if name.endswith(_get_checksum_suffix(content)):
                return content
        return None

    def read_tensors(self, name: str) -> bytes:
        content = self.read_tensors_if_valid(name)
        if content is None:
            raise EdgenasError(
                f"{self.path / _WEIGHTS_NAME / name} is missing or damaged. "
                "`edgenas search --resume` on this run trains those weights again."
            )
        return content

    def remove_tensors(self, stem: str, keep: Collection[str] = ()) -> None:
        """Remove the files that were saved under `stem`, except those named in `keep`."""
        for path in (self.path / _WEIGHTS_NAME).glob(f"{stem}-*"):
            if path.name not in keep:
                path.unlink()

    def _remove_partial_files(self) -> None:
        (self.path / _WEIGHTS_NAME).mkdir(exist_ok=True)
        for pattern in (PARTIAL_FILE_PATTERN, f"{_WEIGHTS_NAME}/{PARTIAL_FILE_PATTERN}"):
            for path in self.path.glob(pattern):
                path.unlink()
        self.log.truncate_partial_line()
        sync_directory(self.path)


def _read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise EdgenasError(f"{path} is damaged: {error}.") from error


def _read_header(run_path: Path) -> JsonObject:
    match header := _read_json(run_path / HEADER_NAME):
        case {"format": int(), "created": str()}:
            return header
    raise EdgenasError(f"{run_path / HEADER_NAME} is damaged: it lacks `format` or `created`.")


def _require_unused(path: Path) -> None:
    """Raise unless `path` is absent or an empty directory."""
    if (path / HEADER_NAME).exists():
        raise EdgenasError(
            f"{path} already holds a run. Choose another --out, or continue it with --resume."
        )
    crash_leftovers = {path / _LOCK_NAME, *path.glob(f".{HEADER_NAME}.*")}
    if path.exists() and (not path.is_dir() or set(path.iterdir()) - crash_leftovers):
        raise EdgenasError(f"{path} exists and is not an empty directory. Choose another --out.")


@contextlib.contextmanager
def _acquire_lock(path: Path) -> Iterator[None]:
    """The kernel releases the lock when its process exits, even on SIGKILL."""
    lock = FileLock(path / _LOCK_NAME, timeout=0)
    try:
        lock.acquire()
    except Timeout:
        raise EdgenasError(
            f"Another edgenas command is using the run {path}. Wait for it to finish."
        ) from None
    try:
        yield
    finally:
        lock.release()


def _remove_unstarted_run(path: Path, new_directories: list[Path]) -> None:
    shutil.rmtree(path / _WEIGHTS_NAME, ignore_errors=True)
    for name in (DATASET_NAME, PAGE_NAME, _LOG_NAME, HEADER_NAME, _LOCK_NAME):
        (path / name).unlink(missing_ok=True)
    with contextlib.suppress(OSError):  # another process has written a file there
        for directory in new_directories:
            directory.rmdir()


def _get_checksum_suffix(content: bytes) -> str:
    return f"{zlib.crc32(content):08x}.safetensors"
