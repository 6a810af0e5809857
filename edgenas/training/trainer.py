"""The training loop. It ends after the schedule's epochs or seconds, whichever comes first."""

import contextlib
import math
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import numpy as np
from torch import Tensor

from edgenas.core.records import Schedule
from edgenas.data.loader import BatchLoader, BatchSampler
from edgenas.device.guard import MemoryGuard
from edgenas.training.batch_norm import has_batch_norm_converged
from edgenas.training.best_weights import BestWeights
from edgenas.training.checkpoint import Checkpoint, TrainerState, dump_state, load_state
from edgenas.training.module import TrainingModule
from edgenas.training.monitor import DivergenceError, Monitor
from edgenas.training.optimizers.coverage import require_optimizer_coverage
from edgenas.training.plan_reporting import PlanReport, PlanReporter
from edgenas.training.step.oom import suppress_oom
from edgenas.training.step.plan import PlanRules
from edgenas.training.step.planner import Planner
from edgenas.training.step.runner import StepRunner, prepare_workload
from edgenas.training.validation import ValidationResult, ValidationTransform

ResultT = TypeVar("ResultT")

CHECKPOINT_INTERVAL_S = 25.0
"""A damaged last checkpoint loses two intervals of work, which is under a minute."""
MIN_TRAINING_S = 0.2
_RESIDENT_MEMORY_FRACTION = 0.5
_MAX_TIMED_STEPS = 1000


@dataclass(frozen=True)
class TrainingCallbacks:
    """The functions through which a training reports."""

    on_step: Callable[[float], None] = lambda progress: None
    on_epoch: Callable[[Any], None] = lambda report: None
    """Receives an EpochReport, or a SupernetEpochEvent from a supernet search."""
    on_plan: Callable[[PlanReport], object] = lambda report: None
    on_checkpoint: Callable[[Checkpoint], object] = lambda checkpoint: None


@dataclass(frozen=True)
class TrainerResult:
    """The length, final validation and speed of a training."""

    epochs: float
    validation: ValidationResult | None
    """None if the loss diverged."""
    seconds_per_image: float | None
    """None if the schedule had no steps."""


@dataclass(frozen=True)
class TrainingResources:
    """The device settings, memory guard and loader that a process's trainings share."""

    rules: PlanRules
    guard: MemoryGuard
    loader: BatchLoader


class Trainer:
    """Trains a TrainingModule's model in place, once.

    Raises InsufficientMemoryError if no plan fits in `memory_fraction` of the available memory.
    """

    def __init__(
        self,
        module: TrainingModule,
        schedule: Schedule,
        resources: TrainingResources,
        callbacks: TrainingCallbacks,
        checkpoint: Checkpoint | None = None,
        memory_fraction: float = 1.0,
        get_time_s: Callable[[], float] | None = None,
    ) -> None:
        """`get_time_s` returns seconds, and defaults to `time.monotonic`."""
        state = checkpoint.position if checkpoint else TrainerState()
        self._get_time_s = get_time_s or time.monotonic
        self._start_time = self._get_time_s() - state.seconds
        self._step, self._elapsed_s = state.steps, state.seconds
        self._module, self._schedule = module, schedule
        self._loader, self._callbacks = resources.loader, callbacks
        examples, model = module.train_examples, module.workload.model
        self._batch_size = batch_size = max(2, min(schedule.batch_size, len(examples)))
        self._steps_per_epoch = len(examples) / batch_size
        self._step_count = max(1, round(schedule.epochs * self._steps_per_epoch))
        self._sampler = BatchSampler(len(examples), batch_size, schedule.seed)
        tests_transforms = schedule.test_transforms and module.can_test_transforms
        self._monitor = Monitor(module.recipe, tests_transforms, state.monitor)
        # Before the model moves to the device, so that the copy stays in host memory.
        self._best_weights = BestWeights(model) if module.restores_best_weights else None
        self._checkpoint_module = self._best_weights or model

        model.train()
        rules = resources.rules
        footprint = prepare_workload(module.workload, rules, batch_size)
        self._optimizers = module.create_optimizers(footprint.amp, self._step_count)
        require_optimizer_coverage(model, self._optimizers)
        reporter = PlanReporter(callbacks.on_plan, self._loader, examples)
        with reporter.defer_reports():
            planner = Planner(
                footprint, rules, batch_size, resources.guard, reporter.report, memory_fraction
            )
            self._runner = StepRunner(module.workload, self._optimizers, planner)
            if checkpoint:
                load_state(checkpoint.tensors, self._checkpoint_module, self._optimizers)
                self._runner.updater.scaler.load_state_dict(state.loss_scaler)
            with suppress_oom():
                max_bytes = _RESIDENT_MEMORY_FRACTION * planner.spare_bytes
                self._loader.keep_resident(examples, max_bytes)

    def run(self) -> TrainerResult:
        """Train and validate. With 0 epochs, only recalibrate batch norm and validate."""
        module = self._module
        if not self._schedule.epochs:
            with self._runner.enter_training_context():
                self._run_inference(module.recalibrate_batch_norm)
                result = self._validate()
            return TrainerResult(0, result if math.isfinite(result.loss) else None, None)
        validation = None
        with self._runner.enter_training_context(), contextlib.suppress(DivergenceError):
            if not self._step:
                self._run_inference(module.prepare_model)
            step_end_times = deque([self._get_time_s()], _MAX_TIMED_STEPS)
            self._run_steps(step_end_times)
            if not has_batch_norm_converged(module.workload.model, self._step):
                self._run_inference(module.recalibrate_batch_norm)
            validation = self._report_epoch(self._step / self._steps_per_epoch, 1)
            if self._best_weights and not self._best_weights.is_latest_best:
                self._best_weights.restore()
                validation = self._validate()
        # The median ignores the first steps, in which kernels are still being selected.
        step_s = float(np.median(np.diff(step_end_times)))
        epochs = self._step / self._steps_per_epoch
        return TrainerResult(epochs, validation, step_s / self._batch_size)

    def _run_steps(self, step_end_times: deque[float]) -> None:
        last_checkpoint_s, steps_per_epoch = self._elapsed_s, self._steps_per_epoch
        while self._progress < 1:
            self._module.recipe.set_learning_rates(self._optimizers, self._progress)
            self._module.update_schedule(self._progress, self._schedule.epochs)
            seed_sequence = np.random.SeedSequence([self._schedule.seed, self._step, 1])
            seed = int(seed_sequence.generate_state(1)[0])
            self._monitor.add_loss(self._runner.run_step(partial(self._load_batch, seed), seed))
            self._step += 1
            step_end_times.append(self._get_time_s())
            self._elapsed_s = step_end_times[-1] - self._start_time
            progress = self._progress
            self._callbacks.on_step(min(progress, 1))
            is_epoch_end = self._step // steps_per_epoch > (self._step - 1) // steps_per_epoch
            if is_epoch_end and self._monitor.is_validation_due(progress):
                self._report_epoch(round(self._step / steps_per_epoch), progress)
            if self._elapsed_s - last_checkpoint_s >= CHECKPOINT_INTERVAL_S and progress < 1:
                self._callbacks.on_checkpoint(
                    self._runner.run_with_oom_retry(self._create_checkpoint)
                )
                last_checkpoint_s = self._elapsed_s

    @property
    def _progress(self) -> float:
        time_fraction = self._elapsed_s / (self._schedule.seconds or math.inf)
        if self._schedule.fill_time:
            return time_fraction
        return max(time_fraction, self._step / self._step_count)

    def _load_batch(self, seed: int) -> tuple[Tensor, ...]:
        module, rng = self._module, np.random.default_rng(seed)
        height, width = module.train_examples.pixels.shape[1:3]
        params = self._monitor.augmentation.sample(
            self._batch_size, (height, width), rng, reflect_borders=module.reflects_borders
        )
        return module.load_batch(self._sampler.get_indices(self._step), params, rng, self._loader)

    def _report_epoch(self, epoch: float, progress: float) -> ValidationResult:
        report, validation = self._monitor.run_validation(
            self._validate, self._is_transform_safe, epoch, progress
        )
        if self._best_weights:
            self._runner.run_with_oom_retry(partial(self._best_weights.update, validation))
        self._callbacks.on_epoch(report)
        return validation

    def _validate(self, transform: ValidationTransform | None = None) -> ValidationResult:
        module = self._module
        return self._run_inference(
            partial(module.validate, module.val_examples, transform=transform)
        )

    def _is_transform_safe(
        self, transform: ValidationTransform, baseline: ValidationResult
    ) -> bool:
        return self._module.is_target_preserving(baseline, self._validate(transform))

    def _run_inference(self, function: Callable[[BatchLoader, int], ResultT]) -> ResultT:
        """Call `function` with the loader and a batch size, which shrinks if memory runs out."""
        planner = self._runner.planner
        return self._runner.run_with_oom_retry(
            lambda: function(self._loader, planner.get_inference_batch_size())
        )

    def _create_checkpoint(self) -> Checkpoint:
        state = TrainerState(
            steps=self._step,
            seconds=self._elapsed_s,
            monitor=self._monitor.synchronize_state(),
            loss_scaler=self._runner.updater.scaler.state_dict(),
        )
        tensors = dump_state(self._checkpoint_module, self._optimizers)
        return Checkpoint(position=state, tensors=tensors)
