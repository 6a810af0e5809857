"""Limiting the time that a search spends on TensorRT builds, which take tens of seconds each."""

import math

from edgenas.core.errors import EdgenasError

_TIME_FRACTION, _MAX_TIME_FRACTION = 0.3, 0.75
_MIN_BUILDS = 5  # three to fit the latency model, and two finalists
_MAX_FINALISTS, _MAX_FINALIST_FRACTION = 5, 0.45
# A careful build's cost in quick builds, until one has been timed.
_CAREFUL_BUILD_FACTOR = 2
# The fraction of the exploration's builds that is available at its start.
_INITIAL_FRACTION = 0.6
_RECENT_BUILD_COUNT = 4


class BuildBudget:
    """With no time limit, every build is allowed."""

    def __init__(self, limit_s: float | None, build_s: float, spent_s: float) -> None:
        """`build_s` is one build's duration, and `spent_s` what the run has already spent."""
        self.total_s = max(_TIME_FRACTION * limit_s, _MIN_BUILDS * build_s) if limit_s else 0.0
        self.spent_s = spent_s
        self.build_count = 0
        self._is_limited = limit_s is not None
        self._durations_s: dict[bool, list[float]] = {False: [build_s], True: []}

    @property
    def remaining_s(self) -> float:
        return max(self.total_s - self.spent_s, 0)

    @property
    def remaining_finalist_count(self) -> float:
        """The number of careful builds that still fit."""
        if not self._is_limited:
            return math.inf
        return self.remaining_s // self._estimate_duration_s(careful=True)

    def record_build(self, duration_s: float, *, careful: bool) -> None:
        self.spent_s += duration_s
        self.build_count += 1
        self._durations_s[careful].append(duration_s)

    def can_build_probe(self, exploration_progress: float) -> bool:
        """Whether a quick build fits. More time is released as the progress goes from 0 to 1."""
        finalists_s = min(
            _MAX_FINALISTS * self._estimate_duration_s(careful=True),
            _MAX_FINALIST_FRACTION * self.total_s,
        )
        fraction = _INITIAL_FRACTION + (1 - _INITIAL_FRACTION) * min(exploration_progress, 1)
        required_s = self.spent_s + self._estimate_duration_s(careful=False)
        return not self._is_limited or required_s <= (self.total_s - finalists_s) * fraction

    def _estimate_duration_s(self, *, careful: bool) -> float:
        # The maximum, because a result from the latency cache takes no time.
        if recent_s := self._durations_s[careful][-_RECENT_BUILD_COUNT:]:
            return max(recent_s)
        return _CAREFUL_BUILD_FACTOR * self._estimate_duration_s(careful=False)


def require_time_for_builds(
    limit_s: float | None, build_s: float, build_count: int = _MIN_BUILDS
) -> None:
    required_s = build_count * build_s / _MAX_TIME_FRACTION
    if limit_s and limit_s < required_s:
        raise EdgenasError(
            f"A TensorRT build takes {build_s:.0f} s here, and a search needs at least "
            f"{build_count}. Pass --time {math.ceil(required_s / 60)}m or, for a good search, "
            "much more."
        )
