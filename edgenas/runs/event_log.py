"""The event log: one JSON object a line, each synced to disk before the next is written."""

import gc
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TypeVar

from pydantic import ValidationError

from edgenas.core.errors import EdgenasError, format_validation_error
from edgenas.core.files import read_user_text
from edgenas.runs.events import Event, StartEvent, parse_event
from edgenas.runs.migration import migrate_event

EventT = TypeVar("EventT", bound=Event)

_MAX_FILE_MIB = 512
_MAX_DETAILS_LENGTH = 200


class EventLog:
    def __init__(self, path: Path) -> None:
        self._path = path

    def read(self) -> list[Event]:
        """Return the complete events, without any partial last line."""
        return _parse_events(self._read_lines(), self._path)

    def truncate_partial_line(self) -> None:
        """Remove a last line that a crash left incomplete, so that appending starts a new line."""
        length = sum(len(line) + 1 for line in self._read_lines())
        with self._path.open("ab") as file:
            if file.tell() > length:
                file.truncate(length)

    def append(self, event: EventT) -> EventT:
        """Write and sync `event`. Returns it as `read` will, so a resumed run sees equal values."""
        line = json.dumps(event.to_json(), allow_nan=False) + "\n"
        length = self._path.stat().st_size
        try:
            with self._path.open("a") as file:
                file.write(line)
                file.flush()
                os.fsync(file.fileno())
        except OSError:  # a full disk may have accepted part of the line
            os.truncate(self._path, length)
            raise
        return type(event).model_validate(json.loads(line))

    def _read_lines(self) -> Sequence[str | bytes]:
        content = self._path.read_bytes() if self._path.exists() else b""
        *lines, _unterminated = content.split(b"\n")
        return _drop_partial_line(lines)


def read_events_file(path: Path) -> list[Event]:
    """Read a log that was copied out of its run, and perhaps saved by an editor."""
    lines = read_user_text(path, "file of events", _MAX_FILE_MIB).rstrip().split("\n")
    events = _parse_events(_drop_partial_line(lines), path)
    if not events or not isinstance(events[0], StartEvent):
        raise EdgenasError(
            f"{path} is neither a run directory nor an event log that begins with a `start` event."
        )
    return events


def _drop_partial_line(lines: Sequence[str | bytes]) -> Sequence[str | bytes]:
    """After a power cut, the end of the last line may be on disk without its start."""
    try:
        json.loads(lines[-1])["event"]
    except (ValueError, TypeError, LookupError, RecursionError):
        return lines[:-1]
    return lines


def _parse_events(lines: Sequence[str | bytes], path: Path) -> list[Event]:
    # Events hold no cycles, and collections would take over half the time on a long log.
    was_gc_enabled = gc.isenabled()
    gc.disable()
    try:
        return [_parse_line(line, number, path) for number, line in enumerate(lines, 1)]
    finally:
        if was_gc_enabled:
            gc.enable()


def _parse_line(line: str | bytes, line_number: int, path: Path) -> Event:
    try:
        return parse_event(migrate_event(json.loads(line)))
    except (ValueError, TypeError, KeyError, ArithmeticError, RecursionError) as error:
        details = ""
        if isinstance(error, ValidationError):
            details = f": {format_validation_error(error)[:_MAX_DETAILS_LENGTH]}"
        raise EdgenasError(
            f"Line {line_number} of {path} is damaged, or not an event{details}."
        ) from error
