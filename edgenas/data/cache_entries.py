"""Cache directories that are built once and atomically."""

import shutil
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock

from edgenas.core.errors import EdgenasError
from edgenas.core.files import get_cache_directory
from edgenas.runner.atomic_write import sync_directory

_MAX_UNUSED_S = 14 * 86400
_PARTIAL_PREFIX = "partial-"


def get_cache_entry(kind: str, key: str, write_entry: Callable[[Path], None]) -> Path:
    """Return the directory of the entry `key` in the cache `kind`.

    If the entry does not exist, `write_entry` first writes its files into an empty directory.
    """
    entry = get_cache_directory(kind) / key
    with FileLock(entry.parent / ".lock"):
        if not entry.exists():
            _remove_stale_entries(entry.parent)
            with tempfile.TemporaryDirectory(prefix=_PARTIAL_PREFIX, dir=entry.parent) as temporary:
                partial_entry = Path(temporary, "entry")
                partial_entry.mkdir()
                write_entry(partial_entry)
                for file in partial_entry.iterdir():  # a power failure could leave the files empty
                    sync_directory(file)
                partial_entry.rename(entry)
        entry.touch()
    return entry


def require_disk_space(directory: Path, required_bytes: int, description: str) -> None:
    """Raise EdgenasError if the `directory` passed to a `write_entry` has too little free space.

    `description` is a plural noun phrase that starts the message.
    """
    free_bytes = shutil.disk_usage(directory).free
    if required_bytes > free_bytes:
        raise EdgenasError(
            f"{description} need {required_bytes / 2**30:.1f} GiB, but only "
            f"{free_bytes / 2**30:.1f} GiB is free in {directory.parents[1]}. Set EDGENAS_CACHE to "
            "a directory on a larger disk, or use --max-images."
        )


def _remove_stale_entries(cache_directory: Path) -> None:
    # The caller holds the lock, so a partial entry belongs to a process that was killed.
    for entry in filter(Path.is_dir, cache_directory.iterdir()):
        unused_s = time.time() - entry.stat().st_mtime
        if entry.name.startswith(_PARTIAL_PREFIX) or unused_s > _MAX_UNUSED_S:
            shutil.rmtree(entry)
