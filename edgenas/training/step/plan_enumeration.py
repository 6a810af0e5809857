"""Enumerates the step plans for one network and batch size, and finds the fastest that fits.

Time is modeled, not measured, so the same available memory always gives the same plan.
"""

import math
from collections.abc import Iterator
from itertools import accumulate
from typing import NamedTuple

from edgenas.core.records import StepPlan
from edgenas.training.step.footprint import Footprint
from edgenas.training.step.plan import PlanRules

# Batch-norm statistics of fewer than 16 images cost accuracy, so checkpointing is tried first.
_PREFERRED_MIN_BATCH_NORM_SIZE, _MIN_BATCH_NORM_SIZE = 16, 8
# Time is modeled in bytes of activations. Each pass through a block adds this fixed cost.
_BLOCK_OVERHEAD_BYTES = {"cpu": 1e6, "cuda": 8e6}
_FORWARD_TIME_FRACTION = 1 / 3


class _FallbackLevel(NamedTuple):
    min_batch_norm_size: int
    fragmentation_fraction: float
    """The fraction of the predicted fragmentation for which memory is reserved."""


# In order of preference. The fragmentation reserve is reduced first, since that only costs time.
_FALLBACK_LEVELS = (
    _FallbackLevel(_PREFERRED_MIN_BATCH_NORM_SIZE, 1.0),
    _FallbackLevel(_PREFERRED_MIN_BATCH_NORM_SIZE, 0.4),
    _FallbackLevel(_PREFERRED_MIN_BATCH_NORM_SIZE, 0.0),
    _FallbackLevel(_MIN_BATCH_NORM_SIZE, 0.4),
    _FallbackLevel(_MIN_BATCH_NORM_SIZE, 0.0),
)


class PlanEstimate(NamedTuple):
    """A plan with its predicted costs. Estimates sort from best to worst."""

    fallback_level: int
    time: float
    """In arbitrary units."""
    checkpointed_blocks: int
    micro_batch_size: int
    live_bytes: float
    """The peak size of a step's activations."""
    planned_bytes: float
    """`live_bytes` plus the fallback level's reserve for fragmentation."""


class PlanEnumerator:
    """The combinations of micro-batch size and checkpointing that `rules` allow."""

    def __init__(self, footprint: Footprint, rules: PlanRules, batch_size: int) -> None:
        self._footprint, self._rules, self._batch_size = footprint, rules, batch_size
        self._peak_bytes = footprint.compute_peak_bytes()
        self._fragmentation_bytes = footprint.fragmentation_bytes
        block_bytes = map(sum, zip(footprint.input_bytes, footprint.inner_bytes, strict=True))
        self._cumulative_block_bytes = list(accumulate(block_bytes, initial=0.0))
        counts = range(len(self._peak_bytes))
        counts_by_rule = {"auto": counts, True: counts[-1:], False: counts[:1]}
        self._checkpoint_counts = counts_by_rule[rules.checkpointing]
        # Micro-batches have near-equal sizes: batch norm is noisy on a small remainder, and fails
        # on a single image.
        requested_count = math.ceil(batch_size / (rules.max_micro_batch_size or batch_size))
        self._min_micro_batch_count = min(requested_count, max(1, batch_size // 2))

    def find_fastest(
        self, available_bytes: float, max_live_bytes: float = math.inf
    ) -> PlanEstimate | None:
        """Return the fastest plan that fits, at the first fallback level that has one."""
        for level in range(len(_FALLBACK_LEVELS)):
            if estimates := list(self._list_feasible(level, available_bytes, max_live_bytes)):
                return min(estimates)
        return None

    def find_smallest(self) -> PlanEstimate:
        """Return the plan with the lowest peak memory."""
        micro_batch_count = self._get_max_micro_batch_count(_MIN_BATCH_NORM_SIZE)
        estimates = (
            self._estimate_plan(len(_FALLBACK_LEVELS) - 1, micro_batch_count, checkpoint_count)
            for checkpoint_count in self._checkpoint_counts
        )
        return min(estimates, key=lambda estimate: estimate.live_bytes)

    def create_plan(self, estimate: PlanEstimate, available_bytes: float) -> StepPlan:
        """Return the plan for `estimate`, with a CUDA graph if one is allowed and fits."""
        # A graph retains its memory while validation allocates more. Checkpointing reads the
        # random state on the host, which a capture forbids.
        can_capture = (
            not estimate.checkpointed_blocks and 2 * estimate.planned_bytes <= available_bytes
        )
        return StepPlan(
            amp=self._footprint.amp,
            micro_batch_size=estimate.micro_batch_size,
            checkpointed_blocks=estimate.checkpointed_blocks,
            cuda_graph=self._rules.cuda_graphs and can_capture,
        )

    def _list_feasible(
        self, level: int, available_bytes: float, max_live_bytes: float
    ) -> Iterator[PlanEstimate]:
        """Yield the largest micro-batch that fits, for each number of checkpointed blocks."""
        min_batch_norm_size, fragmentation_fraction = _FALLBACK_LEVELS[level]
        for checkpoint_count in self._checkpoint_counts:
            peak_bytes = self._peak_bytes[checkpoint_count]
            example_bytes = peak_bytes + fragmentation_fraction * self._fragmentation_bytes
            max_size = int(
                min(available_bytes / example_bytes, max_live_bytes / peak_bytes, self._batch_size)
            )
            if max_size > 0:
                count = max(math.ceil(self._batch_size / max_size), self._min_micro_batch_count)
                if count <= self._get_max_micro_batch_count(min_batch_norm_size):
                    yield self._estimate_plan(level, count, checkpoint_count)

    def _get_max_micro_batch_count(self, min_batch_norm_size: int) -> int:
        min_size = min_batch_norm_size if self._footprint.has_batch_norm else 1
        return max(self._batch_size // min_size, self._min_micro_batch_count)

    def _estimate_plan(
        self, level: int, micro_batch_count: int, checkpoint_count: int
    ) -> PlanEstimate:
        size = math.ceil(self._batch_size / micro_batch_count)
        block_overhead = micro_batch_count * _BLOCK_OVERHEAD_BYTES[self._rules.device]

        def estimate_time(block_count: int) -> float:
            """Return the time of the first `block_count` blocks, forward and backward."""
            batch_bytes = self._batch_size * self._cumulative_block_bytes[block_count]
            return batch_bytes + block_overhead * block_count

        model_time = estimate_time(len(self._cumulative_block_bytes) - 1)
        recomputation_time = _FORWARD_TIME_FRACTION * estimate_time(checkpoint_count)
        accumulation_time = micro_batch_count * self._footprint.total_weight_bytes
        time = model_time + recomputation_time + accumulation_time
        live_bytes = size * self._peak_bytes[checkpoint_count]
        reserve_fraction = _FALLBACK_LEVELS[level].fragmentation_fraction
        planned_bytes = live_bytes + size * self._fragmentation_bytes * reserve_fraction
        return PlanEstimate(level, time, checkpoint_count, size, live_bytes, planned_bytes)
