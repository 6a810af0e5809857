"""The lock that keeps the workers of one machine from training while one of them measures."""

import fcntl
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def acquire_host_lock(*, exclusive: bool, directory: Path | None = None) -> Iterator[None]:
    """Hold the lock, `exclusive` to measure and shared to train.

    The locked `directory` defaults to the temporary directory, which every worker can open,
    whatever its user and its cache directory.
    """
    descriptor = os.open(directory or tempfile.gettempdir(), os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH)
        yield
    finally:
        os.close(descriptor)
