"""Dividing --time between exploration, successive halving and the final training."""

import math
from typing import NamedTuple

from edgenas.core.clock import Clock
from edgenas.workflows.overheads import SHUTDOWN_RESERVE_S
from edgenas.workflows.search.build_budget import BuildBudget

FINAL_TRAINING_FRACTION = 0.5
_FROM_SCRATCH_FINAL_FRACTION, _MAX_FINAL_FRACTION = 0.65, 0.75
_FINAL_TRAINING_MARGIN = 1.2
# Of the search's time. Successive halving gets the rest.
_EXPLORATION_FRACTION = 0.55
# Of the exploration's time. Probes and validations take the rest.
_FIRST_TRAININGS_FRACTION = 0.8
_PLANNED_EVALUATIONS, _MIN_EVALUATIONS = 36, 14
# From scratch, a shorter first training mostly ranks networks by how shallow they are.
_MIN_RANKING_IMAGES, _MIN_RANKING_EPOCHS = 18_000, 2
# A larger network is only better if its final training can be about this long.
_SUFFICIENT_EPOCHS, _MAX_SUFFICIENT_EPOCHS = 8, 30
_SUFFICIENT_IMAGE_RANGE = 40_000, 400_000
_PRETRAINED_IMAGE_FRACTION = 0.3
# For the lowest error in a fixed time, the images to train on grow with the network's size.
_MACS_PER_SUFFICIENT_IMAGE = 50
_COST_SAMPLE_COUNT = 5


class TrainingCostSample(NamedTuple):
    latency_ms: float
    seconds_per_image: float
    macs: float


class TimeBudget:
    """Plans from measured training costs. With no time limit, everything is affordable."""

    def __init__(
        self,
        clock: Clock,
        train_count: int,
        final_epochs: float | None,
        search_start_s: float = 0.0,
        builds: BuildBudget | None = None,
        is_pretrained: bool = False,
    ) -> None:
        """The time before `search_start_s` and that of `builds` are subtracted first."""
        self.builds = builds
        self._clock = clock
        self._train_count = train_count
        self._final_epochs = final_epochs
        self._is_pretrained = is_pretrained
        self._available_s = (clock.limit_s or math.inf) - search_start_s - self._reserved_s
        self._samples: list[TrainingCostSample] = []
        self._final_training_s = 0.0

    @property
    def is_limited(self) -> bool:
        return self._clock.limit_s is not None

    @property
    def search_remaining_s(self) -> float:
        """The time left for exploration and successive halving."""
        return self._clock.remaining_s - self._reserved_s - self._final_training_s

    @property
    def exploration_progress(self) -> float:
        """From 0 to 1."""
        if not self.is_limited:
            return 0.0
        total_s = _EXPLORATION_FRACTION * (self._available_s - self._final_training_s)
        return 1 - self.get_exploration_remaining_s(has_promotions=True) / total_s

    def get_exploration_remaining_s(self, *, has_promotions: bool) -> float:
        if not (self.is_limited and has_promotions):
            return self.search_remaining_s
        search_s = self._available_s - self._final_training_s
        return self.search_remaining_s - (1 - _EXPLORATION_FRACTION) * search_s

    def record_cost(self, sample: TrainingCostSample) -> None:
        self._samples.append(sample)

    def estimate_seconds_per_image(self, latency_ms: float) -> float:
        return latency_ms * self._estimate_cost_per_ms().seconds_per_image

    def compute_affordable_latency_ms(self) -> float:
        """Return the latency of the largest network that the final training can train well."""
        if not self.is_limited:
            return math.inf
        min_images, max_images = _SUFFICIENT_IMAGE_RANGE
        min_images = min(min_images, _MAX_SUFFICIENT_EPOCHS * self._train_count)
        images = min(max(_SUFFICIENT_EPOCHS * self._train_count, min_images), max_images)
        cost = self._estimate_cost_per_ms()
        images_at_1_ms = FINAL_TRAINING_FRACTION * self._available_s / cost.seconds_per_image
        if self._is_pretrained:
            return images_at_1_ms / (_PRETRAINED_IMAGE_FRACTION * images)
        balanced_ms = math.sqrt(max(images_at_1_ms, 0) * _MACS_PER_SUFFICIENT_IMAGE / cost.macs)
        return min(max(balanced_ms, images_at_1_ms / images), images_at_1_ms / min_images)

    def reserve_final_training(self, latency_ms: float) -> None:
        """Set the final training's time, for a winner of `latency_ms`."""
        if not self.is_limited:
            return
        if self._final_epochs is None:
            is_pretrained = self._is_pretrained
            fraction = FINAL_TRAINING_FRACTION if is_pretrained else _FROM_SCRATCH_FINAL_FRACTION
            self._final_training_s = fraction * self._available_s
            return
        image_count = self._final_epochs * self._train_count
        required_s = image_count * self.estimate_seconds_per_image(latency_ms)
        self._final_training_s = min(
            _FINAL_TRAINING_MARGIN * required_s, _MAX_FINAL_FRACTION * self._available_s
        )

    def compute_affordable_images(
        self, latency_ms: float, evaluations: int | None, trainer_count: int = 1
    ) -> float | None:
        """Return the images for each candidate's first training, or None with no time limit."""
        if not self.is_limited:
            return None
        remaining_s = self.get_exploration_remaining_s(has_promotions=True)
        training_s = _FIRST_TRAININGS_FRACTION * trainer_count * remaining_s
        total = training_s / self.estimate_seconds_per_image(latency_ms)
        if evaluations or self._is_pretrained:
            return total / (evaluations or _PLANNED_EVALUATIONS)
        ranking_images = min(_MIN_RANKING_IMAGES, _MIN_RANKING_EPOCHS * self._train_count)
        return min(max(total / _PLANNED_EVALUATIONS, ranking_images), total / _MIN_EVALUATIONS)

    @property
    def _reserved_s(self) -> float:
        return SHUTDOWN_RESERVE_S + (self.builds.remaining_s if self.builds else 0)

    def _estimate_cost_per_ms(self) -> TrainingCostSample:
        """Assume that costs are proportional to latency, and fit that to the slowest networks."""
        slowest = sorted(self._samples)[-_COST_SAMPLE_COUNT:]
        latency_ms, seconds_per_image, macs = map(sum, zip(*slowest, strict=True))
        return TrainingCostSample(1.0, seconds_per_image / latency_ms, macs / latency_ms)
