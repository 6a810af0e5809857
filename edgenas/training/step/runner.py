"""The training step that every training algorithm uses."""

import functools
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from edgenas.device.heap import retain_freed_memory
from edgenas.training.step.cuda_graph import GraphedUpdate
from edgenas.training.step.footprint import Footprint, Workload, measure_footprint
from edgenas.training.step.oom import MemoryPressureError, Result, retry_on_oom
from edgenas.training.step.plan import PlanRules
from edgenas.training.step.planner import Planner
from edgenas.training.step.rollback import Rollback
from edgenas.training.step.update import Updater

# In a CPU step with fewer multiply-adds, the casts cost more time than bfloat16 saves.
_MIN_CPU_AMP_MACS = 1e8
# A step with smaller activations is too short to justify a memory check at each layer.
_MIN_LAYER_CHECK_BYTES = 32 * 2**20
_MAX_QUEUED_STEPS = 2


def prepare_workload(workload: Workload, rules: PlanRules, batch_size: int) -> Footprint:
    """Move the model to the device in channels-last layout, and return its footprint.

    The footprint's `amp` is the precision to train in.
    """
    workload.model.to(rules.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    footprint = measure_footprint(workload, rules.device, rules.amp)
    is_small = footprint.macs * batch_size < _MIN_CPU_AMP_MACS
    if rules.amp_only_if_faster and rules.amp != "off" and is_small:
        return measure_footprint(workload, rules.device, "off")
    return footprint


class StepRunner:
    """Runs training steps within a memory guard's limit, with no cooperation from the model.

    Call `prepare_workload` first, and call `run_step` inside `enter_training_context()`.
    """

    def __init__(
        self, workload: Workload, optimizers: Sequence[torch.optim.Optimizer], planner: Planner
    ) -> None:
        self.planner = planner
        self.updater = Updater(workload, optimizers, planner.device, planner.plan.amp)
        self._model, self._optimizers, self._guard = workload.model, optimizers, planner.guard
        self._uses_gpu = planner.device == "cuda"
        self._rollback = Rollback(workload.model, optimizers)
        self._graphs: dict[object, GraphedUpdate] = {}
        self._queued_events: deque[torch.cuda.Event] = deque()

    @contextmanager
    def enter_training_context(self) -> Iterator[None]:
        """Fork the random state and install the memory checks, for the duration of the context."""
        with ExitStack() as stack:
            devices = [torch.cuda.current_device()] if self._uses_gpu else []
            stack.enter_context(torch.random.fork_rng(devices))
            stack.enter_context(self._guard.register_cache(self._graphs.clear))
            # On a GPU, the allocator enforces the limit.
            if not self._uses_gpu:
                stack.enter_context(retain_freed_memory())
                if self.planner.unconstrained_live_bytes > _MIN_LAYER_CHECK_BYTES:
                    self._install_layer_checks(stack)
            yield

    def run_step(self, load_batch: Callable[[], Sequence[Tensor]], seed: int) -> Tensor:
        """Apply exactly one update, and return its loss without synchronizing with the device.

        After an out-of-memory error, the step is rolled back and retried under a smaller plan, so
        `load_batch` must return the same batch on each call. `seed` seeds dropout and other
        random layers.
        """
        self.planner.update_plan()
        loss = self.run_with_oom_retry(lambda: self._try_step(load_batch(), seed))
        if self._uses_gpu:
            self._limit_queued_steps()
        return loss

    def run_with_oom_retry(self, operation: Callable[[], Result]) -> Result:
        """Run a repeatable `operation`, such as validation, reducing the plan until it fits."""
        result = retry_on_oom(operation, self.planner.reduce_memory_plan)
        self.planner.record_success()
        return result

    def _try_step(self, batch: Sequence[Tensor], seed: int) -> Tensor:
        plan = self.planner.plan
        update: Callable[[Sequence[Tensor]], Tensor] = functools.partial(
            self.updater.apply_update, plan
        )
        graph_key = (plan, *(tensor.shape for tensor in batch))
        if graph_key not in self._graphs:
            self._graphs.clear()
        if plan.cuda_graph:
            update = self._graphs.setdefault(graph_key, GraphedUpdate(update, self._optimizers))
        (torch.cuda if self._uses_gpu else torch.default_generator).manual_seed(seed)
        try:
            with self._rollback.rollback_on_error():
                return update(batch)
        except BaseException:
            self._graphs.clear()
            self.updater.discard_failed_update()
            raise

    def _install_layer_checks(self, stack: ExitStack) -> None:
        for layer in self._model.modules():
            weight = next(layer.parameters(recurse=False), None)
            if weight is not None:
                stack.enter_context(layer.register_forward_pre_hook(self._check_memory))
                if weight.requires_grad:
                    hook = weight.register_post_accumulate_grad_hook(self._check_memory)
                    stack.enter_context(hook)

    def _check_memory(self, *_: Any) -> None:
        if not self._guard.try_free_memory(self.planner.working_bytes):
            raise MemoryPressureError

    def _limit_queued_steps(self) -> None:
        """Wait for older steps, so that wall-clock time reflects the GPU's progress.

        The newest steps stay queued, so the wait never idles the GPU.
        """
        self._queued_events.append(torch.cuda.Event(blocking=True))
        self._queued_events[-1].record()
        if len(self._queued_events) > _MAX_QUEUED_STEPS:
            self._queued_events.popleft().synchronize()
