"""Control of when glibc returns freed memory to the kernel.

By default, glibc unmaps large blocks immediately, so every CPU training step would page-fault on
all of its activations. It never returns the free fragments between smaller blocks.
"""

import ctypes
import functools
import platform
from collections.abc import Iterator
from contextlib import contextmanager

# Parameters of mallopt(3).
_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4
_RETAIN_PARAMETERS = {_TRIM_THRESHOLD: 2**31 - 1, _MMAP_MAX: 0}
# Any mallopt call disables glibc's dynamic thresholds, so these are the dynamic maximums.
_DEFAULT_PARAMETERS = {_TRIM_THRESHOLD: 2**26, _MMAP_THRESHOLD: 2**25, _MMAP_MAX: 65536}


@contextmanager
def retain_freed_memory() -> Iterator[None]:
    """Keep freed memory in the process within this context."""
    _set_malloc_parameters(_RETAIN_PARAMETERS)
    try:
        yield
    finally:
        _set_malloc_parameters(_DEFAULT_PARAMETERS)


def release_freed_memory() -> None:
    """Return all free heap pages to the kernel."""
    if glibc := _load_glibc():
        glibc.malloc_trim(0)


def _set_malloc_parameters(parameters: dict[int, int]) -> None:
    if glibc := _load_glibc():
        for parameter, value in parameters.items():
            glibc.mallopt(parameter, value)


@functools.cache
def _load_glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
