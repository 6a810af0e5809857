"""A command's elapsed and remaining time."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_process_start_s: ContextVar[float | None] = ContextVar("process_start_s", default=None)


@contextmanager
def mark_process_start() -> Iterator[None]:
    """Make clocks created in this context start from now, so that --time includes imports."""
    token = _process_start_s.set(time.monotonic())
    try:
        yield
    finally:
        _process_start_s.reset(token)


class Clock:
    def __init__(self, get_time_s: Callable[[], float] = time.monotonic) -> None:
        self._get_time_s = get_time_s
        self._start_s = _process_start_s.get() or get_time_s()
        self.limit_s: float | None = None

    @property
    def elapsed_s(self) -> float:
        return self._get_time_s() - self._start_s

    @property
    def remaining_s(self) -> float:
        """Infinite if there is no limit."""
        return math.inf if self.limit_s is None else self.limit_s - self.elapsed_s

    def get_time_slice_s(self, fraction: float) -> float | None:
        """Return `fraction` of the remaining time, or None if there is no limit."""
        return None if self.limit_s is None else fraction * self.remaining_s

    def set_elapsed_time(self, elapsed_s: float) -> None:
        self._start_s = self._get_time_s() - elapsed_s

    @contextmanager
    def pause(self, is_paused: bool = True) -> Iterator[None]:
        """Exclude the time spent in this context from `elapsed_s`, if `is_paused`."""
        elapsed_s = self.elapsed_s
        yield
        if is_paused:
            self.set_elapsed_time(elapsed_s)
