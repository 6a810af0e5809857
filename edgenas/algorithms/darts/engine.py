"""The search loop that all four algorithms share."""

import math
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from edgenas.algorithms.darts import layout_update, weight_transfer
from edgenas.algorithms.darts.config import RECOVERY_EPOCHS, Phase
from edgenas.algorithms.darts.initial_layout import create_initial_layout
from edgenas.algorithms.darts.optimizers import compute_exponentiated_lr
from edgenas.algorithms.darts.records import (
    SupernetResult,
    SupernetSearchSetup,
    SupernetSearchState,
)
from edgenas.algorithms.darts.supernet_trainer import SupernetTrainer
from edgenas.core.errors import InfeasibleModelError
from edgenas.data.augmentation import Augmentation
from edgenas.data.loader import BatchSampler
from edgenas.runs.events import SupernetEpochEvent
from edgenas.spaces.darts.layout import Layout
from edgenas.spaces.darts.space import DartsSpace
from edgenas.tasks.network_task import NetworkTask
from edgenas.training import recipes, trainer
from edgenas.training.batch_norm import has_batch_norm_converged, recalibrate_batch_norm
from edgenas.training.checkpoint import Checkpoint, TrainerState, dump_state, load_state
from edgenas.training.module import TrainingSetup
from edgenas.training.monitor import accumulate_losses
from edgenas.training.trainer import TrainingCallbacks, TrainingResources
from edgenas.training.validation import ValidationResult

_FADE_IN_EPOCHS = RECOVERY_EPOCHS / 2
_VALIDATION_FRACTION, _MIN_VALIDATION_IMAGES = 0.25, 64
_RECALIBRATION_IMAGES = 64
# The two kinds of step. Each is also the parity of the training examples that it uses: the
# examples are sorted by label, so even and odd indices make two stratified halves.
_WEIGHT_STEP, _ARCHITECTURE_STEP = range(2)


class SupernetSearch:
    """One search. Raises InfeasibleModelError if the supernet does not fit or its loss diverges."""

    def __init__(
        self,
        setup: SupernetSearchSetup,
        task: NetworkTask[Any],
        training_setup: TrainingSetup,
        resources: TrainingResources,
        callbacks: TrainingCallbacks,
        checkpoint: Checkpoint | None = None,
        memory_fraction: float = 1.0,
        get_time_s: Callable[[], float] | None = None,
    ) -> None:
        """`get_time_s` returns seconds, and defaults to `time.monotonic`."""
        position = checkpoint.position if checkpoint else TrainerState()
        self._get_time_s = get_time_s or time.monotonic
        self._start_time, self._step = self._get_time_s() - position.seconds, position.steps
        self._last_checkpoint_s, self._last_step_s = position.seconds, 0.0
        self._setup, self._task, self._training_setup = setup, task, training_setup
        self._resources, self._callbacks = resources, callbacks
        self._memory_fraction = memory_fraction
        self._halves = [
            training_setup.train_examples.select(slice(parity, None, 2))
            for parity in (_WEIGHT_STEP, _ARCHITECTURE_STEP)
        ]
        batch_size = max(2, min(setup.config.batch_size, len(self._halves[_ARCHITECTURE_STEP])))
        self._config = config = setup.config.model_copy(update={"batch_size": batch_size})
        self._samplers = [BatchSampler(len(half), batch_size, setup.seed) for half in self._halves]
        self._augmentation = Augmentation(shift=recipes.PAPER_SHIFT, mirror=config.mirrors)
        self._phases = config.list_phases()
        passes_per_epoch = config.epochs / sum(phase.name != "sampling" for phase in self._phases)
        self._steps_per_epoch = math.ceil(
            passes_per_epoch * len(self._halves[_WEIGHT_STEP]) / batch_size
        )
        self._pending_losses: list[Tensor] = []

        if checkpoint:
            self._state = SupernetSearchState(**position.search)
        else:
            layout = create_initial_layout(config, setup.input_size)
            self._state = SupernetSearchState(layout=layout)
        self._trainer = self._create_trainer(self._state.layout)
        if checkpoint:
            load_state(checkpoint.tensors, self._trainer.network, self._trainer.optimizers)
        self._trainer.create_step_runners(callbacks.on_plan, memory_fraction)

    def run(self) -> SupernetResult:
        """Run the remaining epochs, and return the final supernet."""
        if self._state.last_report:  # the run may have stopped between its checkpoint and its event
            self._callbacks.on_epoch(SupernetEpochEvent(**self._state.last_report))
        while self._state.epoch < len(self._phases) and (
            self._state.epoch_steps or self._has_time_for_step(1)
        ):
            phase = self._phases[self._state.epoch]
            if self._should_skip_epoch(phase):
                self._update_state(epoch=self._state.epoch + 1)
                continue
            with self._trainer.activate():
                self._prepare_epoch(phase)
                self._train_epoch(phase)
                validation = self._trainer.weight_runner.run_with_oom_retry(self._validate)
            self._end_epoch(phase, validation)
        weights = None
        if self._config.algorithm == "ecopronas":
            weights = weight_transfer.serialize_supernet_weights(self._trainer.network)
        return SupernetResult(
            layout=self._state.layout,
            logits=self._trainer.get_logits().tolist(),
            weights=weights,
            step_fraction=self._step / (self._steps_per_epoch * len(self._phases)),
        )

    def _prepare_epoch(self, phase: Phase) -> None:
        """Set the learning rates, the skip dropout and the latency penalties."""
        supernet_trainer, layout, budget = self._trainer, self._state.layout, self._setup.budget
        supernet_trainer.sgd.param_groups[0]["lr"].fill_(phase.learning_rate)
        supernet_trainer.supernet.skip_keep.fill_(1 - phase.skip_dropout)
        if layout.rewards:
            group = supernet_trainer.architecture_optimizer.param_groups[0]
            group["lr"].fill_(self._compute_architecture_lr())
        if not phase.updates_architecture:
            return
        if budget and not self._state.epoch_steps:
            penalties = budget.compute_penalties(layout, supernet_trainer.get_logits())
            self._update_state(penalties=penalties.tolist())
        if self._state.penalties:
            supernet_trainer.penalties.copy_(torch.tensor(self._state.penalties))

    def _train_epoch(self, phase: Phase) -> None:
        supernet, layout = self._trainer.supernet, self._state.layout
        space = DartsSpace(layout, self._trainer.get_logits()) if phase.name == "sampling" else None
        if not phase.updates_architecture:
            step_kinds = [_WEIGHT_STEP]
        elif layout.rewards:
            step_kinds = [_WEIGHT_STEP, _ARCHITECTURE_STEP]
        else:
            step_kinds = [_ARCHITECTURE_STEP, _WEIGHT_STEP]
        while True:
            step_start_time, completed_steps = self._get_time_s(), self._state.epoch_steps
            epochs = self._state.epoch + completed_steps / self._steps_per_epoch
            supernet.fade.fill_(min((epochs - self._state.grown_at_epoch) / _FADE_IN_EPOCHS, 1))
            if space:  # validation uses the last subnet that the epoch samples
                genotype = space.sample_genotype(
                    np.random.default_rng([self._setup.seed, self._step])
                )
                supernet.path.copy_(self._resources.loader.send(space.create_path_mask(genotype)))
            if completed_steps == self._steps_per_epoch or (
                completed_steps and not self._has_time_for_step(self._epoch_end_fraction)
            ):
                return
            for step_kind in step_kinds:
                self._run_step(step_kind)
            self._step += 1
            self._last_step_s = self._get_time_s() - step_start_time
            self._update_state(epoch_steps=completed_steps + 1)
            self._callbacks.on_step(epochs / len(self._phases))
            if self._elapsed_s - self._last_checkpoint_s >= trainer.CHECKPOINT_INTERVAL_S:
                self._save_checkpoint()

    def _run_step(self, step_kind: int) -> None:
        seed_sequence = np.random.SeedSequence([self._setup.seed, self._step, step_kind])
        seed, module = int(seed_sequence.generate_state(1)[0]), self._trainer.module

        def load_batch() -> tuple[Tensor, ...]:
            rng = np.random.default_rng(seed)
            params = self._augmentation.sample(
                self._config.batch_size,
                self._setup.input_size,
                rng,
                reflect_borders=module.reflects_borders,
            )
            indices = 2 * self._samplers[step_kind].get_indices(self._step) + step_kind
            return module.load_batch(indices, params, rng, self._resources.loader)

        if step_kind == _WEIGHT_STEP:
            self._pending_losses.append(self._trainer.weight_runner.run_step(load_batch, seed))
        else:
            self._trainer.architecture_runner.run_step(load_batch, seed)

    def _validate(self) -> ValidationResult:
        """Validate on a subset that is small in relation to the epoch."""
        network, module, loader = (
            self._trainer.network,
            self._trainer.module,
            self._resources.loader,
        )
        trained_images = self._state.epoch_steps * self._config.batch_size
        image_count = max(_VALIDATION_FRACTION * trained_images, _MIN_VALIDATION_IMAGES)
        stride = max(int(len(module.val_examples) / image_count), 1)
        batch_size = self._trainer.weight_runner.planner.get_inference_batch_size()
        if not has_batch_norm_converged(network, self._state.epoch_steps):
            self._trainer.supernet.skip_keep.fill_(1)
            examples = self._halves[_WEIGHT_STEP]
            recalibrate_batch_norm(network, examples, loader, batch_size, _RECALIBRATION_IMAGES)
        val_examples = module.val_examples.select(slice(None, None, stride))
        return module.validate(val_examples, loader, batch_size)

    def _end_epoch(self, phase: Phase, validation: ValidationResult) -> None:
        """Update the layout, save a checkpoint, and report the supernet as it was in the epoch."""
        self._read_losses()
        state, old_trainer, budget = self._state, self._trainer, self._setup.budget
        live = np.array(state.layout.live)
        mixtures = np.where(live, old_trainer.get_mixtures().astype(float).round(3), None)  # type: ignore[call-overload]
        parent_ids = self._update_layout(phase)
        layout = self._trainer.supernet.layout
        report = SupernetEpochEvent(
            epoch=state.epoch + 1,
            phase=phase.name,
            steps=state.epoch_steps,
            train_loss=state.epoch_loss_sum / state.epoch_steps,
            val_loss=_require_finite(validation.loss),
            params=old_trainer.weight_count,
            predicted_ms=(
                budget.predict_derived_ms(state.layout, old_trainer.get_logits())
                if budget
                else None
            ),
            cells=[plan.model_dump(mode="json") for plan in state.layout.cells],
            mixtures=mixtures.tolist(),
            pruned=np.argwhere(live & ~np.array(layout.live)[: len(live)]).tolist(),
            grown=list(parent_ids.items()),
            **validation.metric_fields,
        )
        self._update_state(
            layout=layout,
            epoch=state.epoch + 1,
            epoch_steps=0,
            epoch_loss_sum=0.0,
            last_report=report.model_dump(mode="json", exclude_unset=True),
        )
        self._save_checkpoint()
        self._callbacks.on_epoch(report)
        if self._trainer is not old_trainer:
            del old_trainer  # so that the new plan can use its memory
            self._trainer.create_step_runners(self._callbacks.on_plan, self._memory_fraction)

    def _update_layout(self, phase: Phase) -> dict[int, int]:
        """Replace the trainer if the phase changes the layout. Returns the new cells' parents."""
        layout, logits, budget = self._state.layout, self._trainer.get_logits(), self._setup.budget
        later_phases, parent_ids = self._phases[self._state.epoch + 1 :], dict[int, int]()
        if phase.layout_update == "next_stage":
            self._update_state(stage=self._state.stage + 1)
            layout = layout_update.create_stage_layout(
                layout, logits, self._config, self._state.stage, budget
            )
            self._trainer = self._create_trainer(layout)
        elif phase.layout_update == "wipeout":
            remaining_updates = self._count_architecture_updates(later_phases)
            layout = layout_update.wipe_out_ops(
                layout, logits, self._compute_architecture_lr(), remaining_updates
            )
        elif phase.layout_update == "prune_and_grow":
            remaining_rounds = sum(
                later_phase.layout_update == "prune_and_grow" for later_phase in later_phases
            )
            layout, parent_ids = layout_update.prune_and_grow(
                layout, logits, self._config, remaining_rounds, budget
            )
            self._update_state(grown_at_epoch=self._state.epoch + 1)
        # A new supernet, so that the pruned ops take no time, memory or optimizer state.
        if layout != self._trainer.supernet.layout:
            old_trainer, self._trainer = self._trainer, self._create_trainer(layout)
            self._trainer.copy_state_from(old_trainer, parent_ids)
        return parent_ids

    def _create_trainer(self, layout: Layout) -> SupernetTrainer:
        seed = self._setup.seed + self._step
        supernet_trainer = SupernetTrainer(
            layout, self._config, self._task, self._training_setup, self._resources, seed
        )
        recipes.fit_normalization(supernet_trainer.network, self._halves[_WEIGHT_STEP])
        return supernet_trainer

    def _compute_architecture_lr(self) -> float:
        return compute_exponentiated_lr(self._count_architecture_updates(self._phases))

    def _count_architecture_updates(self, phases: list[Phase]) -> int:
        """Estimate the updates in `phases`, from the steps that the last epoch had time for."""
        last_report = self._state.last_report
        steps_per_epoch: int = last_report["steps"] if last_report else self._steps_per_epoch
        return steps_per_epoch * sum(phase.updates_architecture for phase in phases)

    def _should_skip_epoch(self, phase: Phase) -> bool:
        """Behind schedule, only the last epoch and the epochs that deepen the supernet run."""
        is_optional = phase.layout_update in (None, "wipeout") and self._epoch_end_fraction < 1
        return (
            is_optional
            and not self._state.epoch_steps
            and not self._has_time_for_step(self._epoch_end_fraction)
        )

    def _has_time_for_step(self, time_fraction: float) -> bool:
        """Return whether a step would end within `time_fraction` of the limit, or is step 0."""
        limit_s = time_fraction * (self._setup.seconds or math.inf)
        return not self._step or self._elapsed_s + self._last_step_s <= limit_s

    def _read_losses(self) -> None:
        loss_sum = accumulate_losses(self._state.epoch_loss_sum, self._pending_losses)
        self._pending_losses.clear()
        self._update_state(epoch_loss_sum=_require_finite(loss_sum))

    def _save_checkpoint(self) -> None:
        self._read_losses()
        self._last_checkpoint_s = self._elapsed_s
        position = TrainerState(
            steps=self._step,
            seconds=self._last_checkpoint_s,
            search=self._state.model_dump(mode="json"),
        )
        tensors = dump_state(self._trainer.network, self._trainer.optimizers)
        self._callbacks.on_checkpoint(Checkpoint(position=position, tensors=tensors))

    def _update_state(self, **changes: object) -> None:
        self._state = self._state.model_copy(update=changes)

    @property
    def _epoch_end_fraction(self) -> float:
        """The fraction of the time limit by which the current epoch should end."""
        return (self._state.epoch + 1) / len(self._phases)

    @property
    def _elapsed_s(self) -> float:
        return self._get_time_s() - self._start_time


def _require_finite(loss: float) -> float:
    if not math.isfinite(loss):
        raise InfeasibleModelError(f"The supernet's loss diverged to {loss}.")
    return loss
