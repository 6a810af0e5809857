"""Detects out-of-memory errors, and retries the operations that raised them."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch

Result = TypeVar("Result")

# Most are a plain RuntimeError. A message matches if it contains all the substrings of one entry.
_OOM_MESSAGE_SUBSTRINGS = (
    # JetPack 6's torch queries NVML about the failure, which a Jetson's NVML does not support.
    ("NVML_SUCCESS == r INTERNAL ASSERT FAILED", "CUDACachingAllocator.cpp"),
    ("CUDA driver error: out of memory",),
    ("CUDA error: out of memory",),
    ("CUBLAS_STATUS_ALLOC_FAILED",),
    ("CUDNN_STATUS_", "ALLOC", "_FAILED"),
    ("DefaultCPUAllocator", "memory"),
    ("std::bad_alloc",),
)


class MemoryPressureError(MemoryError):
    """The memory guard interrupted a step that was about to exceed the limit."""


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError | torch.cuda.OutOfMemoryError):
        return True
    return isinstance(error, RuntimeError) and any(
        all(substring in str(error) for substring in substrings)
        for substrings in _OOM_MESSAGE_SUBSTRINGS
    )


@contextmanager
def suppress_oom() -> Iterator[None]:
    """Ignore an out-of-memory error, for an optional optimization such as filling a cache."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise


def retry_on_oom(operation: Callable[[], Result], recover: Callable[[str], None]) -> Result:
    """Call `operation` until it does not run out of memory, and return its result.

    After each failure, `recover` is called with the reason as a clause. It raises to stop retrying.
    """
    while True:
        try:
            return operation()
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            if isinstance(error, MemoryPressureError):
                reason = "memory usage approached the limit"
            else:
                reason = "a memory allocation failed"
        # The traceback references the failed attempt's tensors until the except block ends.
        gc.collect()
        recover(reason)
