"""Running a training job or a supernet search in this process, for any task."""

import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch

from edgenas.algorithms.darts.engine import SupernetSearch
from edgenas.algorithms.darts.records import SupernetResult
from edgenas.algorithms.darts.weight_transfer import load_inherited_weights
from edgenas.core.errors import InfeasibleModelError
from edgenas.core.records import Architecture, ImageSize
from edgenas.data.cache import ExampleSource
from edgenas.device.guard import InsufficientMemoryError, MemoryGuard
from edgenas.execution.jobs import SupernetJob, Teacher, TrainJob, TrainJobResult
from edgenas.tasks.network_task import NetworkTask
from edgenas.tasks.registry import create_task
from edgenas.tasks.task import Task
from edgenas.training.model import Network, TaskModel
from edgenas.training.module import TrainingModule, TrainingSetup
from edgenas.training.recipes import PRETRAINED_INITIALIZATION_BYTES, select_recipe
from edgenas.training.step.oom import retry_on_oom
from edgenas.training.step.planner import Planner
from edgenas.training.step.runner import prepare_workload
from edgenas.training.trainer import MIN_TRAINING_S, Trainer, TrainingCallbacks, TrainingResources

_MAX_OOM_RETRIES = 2


class _PreparedTraining(NamedTuple):
    model: TaskModel
    module: TrainingModule
    trainer: Trainer


class JobTrainer:
    """Builds each job's model, loads or initializes its weights, and trains it."""

    def __init__(
        self, host_guard: MemoryGuard, resources: TrainingResources, images: ExampleSource
    ) -> None:
        self._host_guard, self._resources, self._images = host_guard, resources, images
        # The first optimizer imports much of torch, which would count towards the first training.
        torch.optim.SGD([torch.zeros(1)])

    def run(
        self, job: TrainJob | SupernetJob, callbacks: TrainingCallbacks
    ) -> TrainJobResult | SupernetResult:
        """Run `job`. Raises InfeasibleModelError if it runs out of memory or diverges."""
        if isinstance(job, TrainJob):
            return self._train(job, callbacks)
        return self._search_supernet(job, callbacks)

    def _search_supernet(self, job: SupernetJob, callbacks: TrainingCallbacks) -> SupernetResult:
        task = create_task(job.task)
        assert isinstance(task, NetworkTask), "the search refuses any other task before it starts"
        search = SupernetSearch(
            job.setup,
            task,
            self._create_setup({}, job.setup.input_size),
            self._resources,
            callbacks,
            job.checkpoint,
            job.memory_fraction,
        )
        return search.run()

    def _train(self, job: TrainJob, callbacks: TrainingCallbacks) -> TrainJobResult:
        start_time = time.monotonic() - (job.checkpoint.position.seconds if job.checkpoint else 0)
        retry_count = 0

        def free_memory(reason: str) -> None:
            nonlocal retry_count
            retry_count += 1
            if retry_count > _MAX_OOM_RETRIES:
                raise InsufficientMemoryError(f"Training could not start: {reason}.")
            self._resources.guard.release_caches()

        model, module, trainer = retry_on_oom(lambda: self._prepare(job, callbacks), free_memory)
        result = trainer.run()
        if result.validation is None:
            raise InfeasibleModelError("The loss diverged.")
        evaluator, epochs = result.validation.evaluator, job.previous_epochs + result.epochs
        return TrainJobResult(
            score=evaluator.compute_score(result.validation.loss, epochs),
            details=module.get_details() | evaluator.get_details(),
            weights=retry_on_oom(model.dump_weights, free_memory),
            cost_s=time.monotonic() - start_time,
            seconds_per_image=result.seconds_per_image,
        )

    def _prepare(self, job: TrainJob, callbacks: TrainingCallbacks) -> _PreparedTraining:
        task, schedule = create_task(job.task), job.schedule
        # The teacher runs first, so that the two models are never in memory together.
        soft_targets = (
            self._run_teacher(task, job.teacher, schedule.batch_size) if job.teacher else ()
        )
        model = task.load_model(job.architecture, self._host_guard, seed=schedule.seed)
        setup = replace(
            self._create_setup(job.architecture, model.input_size),
            paper=schedule.paper,
            weight_source=job.initial_weights.source if job.initial_weights else None,
            soft_targets=soft_targets,
            on_progress=callbacks.on_step,
        )
        self._initialize_weights(model, job, setup)
        start_time = time.monotonic()
        module = task.create_training_module(model, setup)
        if schedule.seconds:  # creating the module can be slow, as when it caches features
            remaining_s = max(schedule.seconds - (time.monotonic() - start_time), MIN_TRAINING_S)
            schedule = schedule.model_copy(update={"seconds": remaining_s})
        trainer = Trainer(
            module, schedule, self._resources, callbacks, job.checkpoint, job.memory_fraction
        )
        return _PreparedTraining(model, module, trainer)

    def _create_setup(self, architecture: Architecture, input_size: ImageSize) -> TrainingSetup:
        return TrainingSetup(
            architecture=architecture,
            train_examples=self._images.get_train_examples(input_size),
            val_examples=self._images.get_val_examples(input_size),
            device=self._resources.rules.device,
            guard=self._resources.guard,
        )

    def _initialize_weights(self, model: TaskModel, job: TrainJob, setup: TrainingSetup) -> None:
        initial_weights = job.initial_weights
        if initial_weights is None:
            image_model = model.get_image_model()
            if image_model.features.backbone:
                required_bytes = PRETRAINED_INITIALIZATION_BYTES
                self._host_guard.require_memory(required_bytes, "Loading the pretrained weights")
            select_recipe(image_model, setup.paper).initialize(image_model, setup.train_examples)
        elif initial_weights.source == "model":
            model.load_weights(initial_weights.tensors)
        elif initial_weights.source == "backbone":
            model.load_backbone_weights(initial_weights.tensors)
        else:
            assert isinstance(model, Network)  # only a NetworkTask has a supernet
            load_inherited_weights(model, initial_weights.tensors)

    def _run_teacher(
        self, task: Task[Any, Any], teacher: Teacher, batch_size: int
    ) -> Sequence[np.ndarray]:
        """Return the teacher's soft targets for the training images."""
        model = task.load_model(teacher.architecture, self._host_guard, teacher.weights)
        setup = self._create_setup(teacher.architecture, model.input_size)
        module = task.create_training_module(model, replace(setup, weight_source="model"))
        rules, guard = self._resources.rules, self._resources.guard
        footprint = prepare_workload(module.workload, rules, batch_size)
        inference_batch_size = Planner(
            footprint, rules, batch_size, guard
        ).get_inference_batch_size()
        return module.compute_soft_targets(self._resources.loader, inference_batch_size)
