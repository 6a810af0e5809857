"""Keeps a training on the fastest plan that fits, as the available memory changes."""

import math
from collections.abc import Callable

from edgenas.core.records import Record, StepPlan
from edgenas.device.guard import InsufficientMemoryError, MemoryGuard
from edgenas.training.step.footprint import Footprint
from edgenas.training.step.plan import PlanRules
from edgenas.training.step.plan_enumeration import PlanEnumerator

# Kernels are compiled, and their code is paged in, during the first step.
_FIRST_STEP_BYTES = 16 * 2**20
_MARGIN_BYTES = 32 * 2**20
_MEMORY_REDUCTION_FACTOR = 0.7
_UPGRADE_MEMORY_FRACTION = 0.9
_INITIAL_UPGRADE_INTERVAL_STEPS = 20
_MAX_SMALLEST_PLAN_FAILURES = 3
_MAX_INFERENCE_BATCH_SIZE = 128
# A layer's float32 input and output, and the fragmentation between them.
_INFERENCE_TENSOR_COUNT = 12


def estimate_inference_bytes(footprint: Footprint) -> float:
    """Return the inference memory per image."""
    return _INFERENCE_TENSOR_COUNT * footprint.max_tensor_bytes


def select_inference_batch_size(image_bytes: float, available_bytes: float) -> int:
    """Return the largest power of 2 that fits in `available_bytes`, from 1 to 128."""
    max_size = max(available_bytes / image_bytes, 1)
    return min(2 ** int(math.log2(max_size)), _MAX_INFERENCE_BATCH_SIZE)


class PlanChange(Record):
    """A newly selected plan, as stored in the `plan` event."""

    plan: StepPlan
    reason: str
    """Either "start", or a clause that completes "Now <plan>, as <reason>."."""
    batch_size: int
    predicted_bytes: int
    """The predicted peak memory of the whole command under this plan."""


class Planner:
    """Selects the `plan` of one training, and revises it between steps."""

    def __init__(
        self,
        footprint: Footprint,
        rules: PlanRules,
        batch_size: int,
        guard: MemoryGuard,
        on_change: Callable[[PlanChange], object] = lambda change: None,
        memory_fraction: float = 1.0,
    ) -> None:
        """Select the first plan, within `memory_fraction` of the guard's available memory.

        Raises InsufficientMemoryError if no plan fits.
        """
        self._footprint, self._batch_size = footprint, batch_size
        self.device = rules.device
        self._enumerator = PlanEnumerator(footprint, rules, batch_size)
        self._ideal = self._enumerator.find_fastest(math.inf) or self._enumerator.find_smallest()
        self.guard, self._on_change, self._memory_fraction = guard, on_change, memory_fraction
        self._has_stepped = False
        self._max_live_bytes = math.inf
        self._upgrade_interval_steps = _INITIAL_UPGRADE_INTERVAL_STEPS
        self._steps_since_replan = 0
        self._smallest_plan_failure_count = 0
        self._select_plan()
        self._report_change("start")

    @property
    def unconstrained_live_bytes(self) -> float:
        """The peak size of the activations if there were no memory limit."""
        return self._ideal.live_bytes

    @property
    def working_bytes(self) -> float:
        """The maximum that a step allocates between one layer and the next."""
        return self._estimate.micro_batch_size * self._footprint.working_bytes + _MARGIN_BYTES

    @property
    def spare_bytes(self) -> float:
        """The available memory that the current plan does not need."""
        return self._available_bytes - self._estimate.planned_bytes * self._memory_pool_count

    @property
    def _memory_pool_count(self) -> int:
        """A CUDA graph has a private memory pool, which eager operations cannot reuse."""
        return 2 if self.plan.cuda_graph else 1

    def get_inference_batch_size(self) -> int:
        """Return the inference batch size that fits alongside the current plan."""
        available_bytes = min(self._available_bytes / self._memory_pool_count, self._max_live_bytes)
        return select_inference_batch_size(
            estimate_inference_bytes(self._footprint), available_bytes
        )

    def update_plan(self) -> None:
        """Before a step, replan if the limit has dropped, and periodically try a faster plan."""
        self.guard.try_free_memory(0)
        available_bytes = self._compute_available_bytes(self.guard.poll().limit_bytes)
        self._steps_since_replan += 1
        is_upgrade_due = self._steps_since_replan > self._upgrade_interval_steps
        if available_bytes < self._estimate.planned_bytes:
            self._replan("other processes reduced the available memory")
        elif is_upgrade_due and self._estimate != self._ideal:
            self._steps_since_replan = 0
            fastest = self._enumerator.find_fastest(_UPGRADE_MEMORY_FRACTION * available_bytes)
            if fastest is not None and fastest < self._estimate:
                if self._max_live_bytes < math.inf:  # back off, in case the plan fails again
                    self._upgrade_interval_steps *= 2
                self._max_live_bytes = math.inf
                self._replan("more memory became available")

    def record_success(self) -> None:
        self._has_stepped, self._smallest_plan_failure_count = True, 0

    def reduce_memory_plan(self, reason: str) -> None:
        """Select a smaller plan after an out-of-memory error that was not predicted.

        Raises InsufficientMemoryError if the smallest plan fails repeatedly.
        """
        if self._estimate.live_bytes <= self._enumerator.find_smallest().live_bytes:
            self._smallest_plan_failure_count += 1
            if self._smallest_plan_failure_count >= _MAX_SMALLEST_PLAN_FAILURES:
                raise InsufficientMemoryError(
                    f"Training failed {self._smallest_plan_failure_count} times with the smallest "
                    f"plan (micro-batch size {self.plan.micro_batch_size}), because {reason}."
                )
        failed_bytes = min(self._estimate.live_bytes, self._max_live_bytes)
        self._max_live_bytes = _MEMORY_REDUCTION_FACTOR * failed_bytes
        self.guard.release_caches()
        self._replan(reason)

    def _replan(self, reason: str) -> None:
        previous_plan, self._steps_since_replan = self.plan, 0
        self._select_plan()
        if self.plan != previous_plan:
            self._report_change(reason)

    def _select_plan(self) -> None:
        guard, smallest = self.guard, self._enumerator.find_smallest()
        fixed_bytes = self._footprint.compute_fixed_bytes(self._batch_size) + _MARGIN_BYTES
        fixed_bytes += -self._footprint.persistent_bytes if self._has_stepped else _FIRST_STEP_BYTES
        if not guard.try_free_memory(
            fixed_bytes + self._ideal.planned_bytes / self._memory_fraction
        ):
            guard.require_memory(
                fixed_bytes + smallest.live_bytes / self._memory_fraction, "Training"
            )
        usage = guard.read()
        self._baseline_bytes = usage.used_bytes + fixed_bytes
        self._available_bytes = self._compute_available_bytes(usage.limit_bytes)
        fastest = self._enumerator.find_fastest(self._available_bytes, self._max_live_bytes)
        self._estimate = fastest or smallest
        self.plan = self._enumerator.create_plan(self._estimate, self._available_bytes)

    def _compute_available_bytes(self, limit_bytes: int) -> float:
        """Return the memory that activations may use under `limit_bytes`."""
        return self._memory_fraction * (limit_bytes - self._baseline_bytes)

    def _report_change(self, reason: str) -> None:
        self._on_change(
            PlanChange(
                plan=self.plan,
                reason=reason,
                batch_size=self._batch_size,
                predicted_bytes=round(self._baseline_bytes + self._estimate.planned_bytes),
            )
        )
