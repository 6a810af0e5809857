"""Successive halving: the training length of each rung, and the ranking that promotes candidates.

Each rung continues from the weights of the previous one, and so does the final training.
"""

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

from edgenas.core.records import Candidate

_EPOCH_GROWTH = 3
_RUNG_COUNT = 3
_MAX_PROMOTED = 10
# The first rung's length in images: its minimum, and its range when there is no time limit.
_MIN_FIRST_RUNG_IMAGES = 2_000
_DEFAULT_FIRST_RUNG_IMAGES = 6_000, 50_000
_MIN_DEPTH, _TYPICAL_DEPTH, _MAX_DEPTH = 3, 5, 8
_DEPTH_EXPONENT_PER_DOUBLING, _FULL_TRAINING_EPOCHS = 0.015, 14
LOSS_TO_ERROR_EXPONENT = 2
"""Early in a training, the error's relative change is about twice that of the loss."""


class Rung(NamedTuple):
    candidate_count: int
    """The number of candidates that are promoted to this rung."""
    extra_epochs: float


class HalvingSchedule(NamedTuple):
    epochs: tuple[float, ...]
    """A candidate's cumulative epochs after each rung."""

    @classmethod
    def from_first_rung(cls, first_epochs: float) -> "HalvingSchedule":
        return cls(tuple(first_epochs * _EPOCH_GROWTH**rung for rung in range(_RUNG_COUNT)))

    @classmethod
    def from_last_rung(cls, last_epochs: float, train_count: int) -> "HalvingSchedule":
        """Omit the lower rungs that would see too few images to rank candidates."""
        lower_epochs = (last_epochs / _EPOCH_GROWTH**2, last_epochs / _EPOCH_GROWTH)
        useful = (e for e in lower_epochs if e * train_count >= _MIN_FIRST_RUNG_IMAGES)
        return cls((*useful, last_epochs))

    def skip_first_training(self) -> "HalvingSchedule":
        """Return a schedule whose first rung scores inherited weights without training them."""
        return HalvingSchedule((0.0, *(self.epochs[1:] or self.epochs)))

    def list_rungs(self, candidate_count: int) -> list[Rung]:
        """Return the rungs after the first, for a search of `candidate_count` candidates."""
        top_quarter = min(max(3, round(candidate_count / 4)), _MAX_PROMOTED)
        counts = [top_quarter, 3 if top_quarter > 3 else 2]
        return [
            Rung(min(count, candidate_count), later - earlier)
            for count, earlier, later in zip(counts, self.epochs, self.epochs[1:], strict=False)
        ]


def compute_first_rung_epochs(train_count: int, affordable_images: float | None) -> float:
    """Return the first rung's epochs. `affordable_images` is None if there is no time limit."""
    min_images, max_images = _DEFAULT_FIRST_RUNG_IMAGES
    if affordable_images is None:
        return min(max(train_count / 2, min_images), max_images) / train_count
    images = max(affordable_images, _MIN_FIRST_RUNG_IMAGES)
    return min(images, max(max_images, 2 * train_count)) / train_count


def compute_depth_correction(depth: float | None, epochs: float) -> float:
    """Return the factor by which a loss after `epochs` overstates that of a typical depth.

    A deeper network starts more slowly and improves for longer.
    """
    if depth is None or not epochs:
        return 1.0
    remaining_doublings = max(math.log2(_FULL_TRAINING_EPOCHS / epochs), 0)
    relative_depth = min(max(depth, _MIN_DEPTH), _MAX_DEPTH) / _TYPICAL_DEPTH
    return relative_depth ** (_DEPTH_EXPONENT_PER_DOUBLING * remaining_doublings)


def rank_candidates(
    candidates: Iterable[Candidate],
    get_depth: Callable[[Candidate], float | None] = lambda candidate: None,
) -> list[Candidate]:
    """Sort by depth-corrected ranking key, best first."""

    def get_key(candidate: Candidate) -> float:
        score = candidate.score
        return score.ranking_key / compute_depth_correction(get_depth(candidate), score.epochs)

    return sorted(candidates, key=get_key)
