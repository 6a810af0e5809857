"""Artifacts: sets of files that are sent to a worker once, and identified by their SHA-256."""

import hashlib
import threading
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from edgenas.core.errors import EdgenasError

CHUNK_BYTES = 2**23


class FileChunk(NamedTuple):
    """Bytes to append to the artifact's file `name`."""

    name: str
    content: bytes


ChunkReader = Callable[[], Iterable[FileChunk]]
"""Returns an artifact's chunks, in the same order on every call."""


def read_file_chunks(*paths: Path) -> Iterator[FileChunk]:
    """Yield the chunks of an artifact that holds the files at `paths`."""
    for path in paths:
        with path.open("rb") as file:
            while content := file.read(CHUNK_BYTES):
                yield FileChunk(path.name, content)


def split_content(name: str, content: bytes) -> Iterator[FileChunk]:
    """Yield the chunks of a file `name` that holds `content`."""
    for start in range(0, len(content), CHUNK_BYTES):
        yield FileChunk(name, content[start : start + CHUNK_BYTES])


def compute_digest(chunks: Iterable[FileChunk]) -> str:
    """Return the hexadecimal SHA-256 of the names, lengths and contents of `chunks`."""
    hasher = hashlib.sha256()
    for chunk in chunks:
        _hash_chunk(hasher, chunk)
    return hasher.hexdigest()


class IncomingTransfer:
    """Writes an artifact's chunks into the directory of a new cache entry."""

    def __init__(self, directory: Path, expected_digest: str) -> None:
        self._directory, self._expected_digest = directory, expected_digest
        self._hasher = hashlib.sha256()
        self._write_error: OSError | None = None
        self.finished = threading.Event()
        """Set after the last chunk, or after a failed write."""

    def write_chunk(self, chunk: FileChunk) -> None:
        _hash_chunk(self._hasher, chunk)
        try:
            # Only the base name is used, so that no chunk is written outside the directory.
            with (self._directory / Path(chunk.name).name).open("ab") as file:
                file.write(chunk.content)
        except OSError as error:
            self._write_error = error
            self.finished.set()

    def verify_digest(self) -> None:
        """Raise EdgenasError unless every chunk has arrived intact and has been written."""
        if self._write_error or self._hasher.hexdigest() != self._expected_digest:
            cause = self._write_error or "the transfer was truncated or corrupted"
            raise EdgenasError(
                f"A job's files could not be stored in {self._directory.parents[1]}: {cause}"
            )


def _hash_chunk(hasher: "hashlib._Hash", chunk: FileChunk) -> None:
    hasher.update(f"{chunk.name} {len(chunk.content)}\n".encode())
    hasher.update(chunk.content)
