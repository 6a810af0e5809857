"""One supernet, with the optimizers and step runners of its weights and its mixing weights."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from edgenas.algorithms.darts import growth, optimizers, weight_transfer
from edgenas.algorithms.darts.config import PEAK_LEARNING_RATE, SupernetSearchConfig
from edgenas.core.records import PaperRecipe
from edgenas.spaces.darts import inheritance
from edgenas.spaces.darts.layout import Layout
from edgenas.spaces.darts.supernet import Supernet, SupernetPlan
from edgenas.tasks.network_task import NetworkTask
from edgenas.training.module import TrainingSetup
from edgenas.training.optimizers.coverage import require_optimizer_coverage
from edgenas.training.optimizers.sgd import create_clipped_sgd
from edgenas.training.plan_reporting import PlanReport, PlanReporter
from edgenas.training.step.footprint import Workload
from edgenas.training.step.planner import Planner
from edgenas.training.step.runner import StepRunner, prepare_workload
from edgenas.training.trainer import TrainingResources

# As in the papers, the loss has no label smoothing and no class weights.
_SEARCH_RECIPE = PaperRecipe(
    learning_rate=PEAK_LEARNING_RATE, decay="cosine", weight_decay=3e-4, label_smoothing=0.0
)


class SupernetTrainer:
    """Alternates two kinds of step on the loss of the task's TrainingModule."""

    def __init__(
        self,
        layout: Layout,
        config: SupernetSearchConfig,
        task: NetworkTask[Any],
        setup: TrainingSetup,
        resources: TrainingResources,
        seed: int,
    ) -> None:
        self._resources, self._batch_size = resources, config.batch_size
        self.network = task.build_model(SupernetPlan(layout), seed)
        self.module = task.create_training_module(
            self.network, replace(setup, paper=_SEARCH_RECIPE)
        )
        self.network.to(resources.rules.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        assert isinstance(self.network.features, Supernet)
        self.supernet = self.network.features
        logits, adam_lr = self.supernet.logits, config.adam_learning_rate
        self._weights = [
            parameter for parameter in self.network.parameters() if parameter is not logits
        ]
        self.sgd = create_clipped_sgd(self._weights, _SEARCH_RECIPE.weight_decay)
        self.architecture_optimizer = (
            optimizers.create_architecture_adam(logits, adam_lr, config.algorithm == "pdarts")
            if adam_lr
            else optimizers.ExponentiatedGradient(logits, config.batch_size)
        )
        self.optimizers = [self.sgd, self.architecture_optimizer]
        require_optimizer_coverage(self.network, self.optimizers)
        self.penalties = torch.zeros_like(logits)
        """The loss that each unit of each mixing weight adds in an architecture step."""

    @property
    def weight_count(self) -> int:
        """The number of parameters, without the logits."""
        return sum(weight.numel() for weight in self._weights)

    def get_logits(self) -> np.ndarray:
        return self.supernet.logits.detach().cpu().numpy()

    def get_mixtures(self) -> np.ndarray:
        return self.supernet.compute_mixtures().detach().cpu().numpy()

    def create_step_runners(
        self, on_plan: Callable[[PlanReport], object], memory_fraction: float = 1.0
    ) -> None:
        """Create the step runners, before the first step. Raises InsufficientMemoryError."""
        rules, guard, batch_size = self._resources.rules, self._resources.guard, self._batch_size
        reporter = PlanReporter(on_plan, self._resources.loader, self.module.train_examples)

        def create_runner(
            optimizer: torch.optim.Optimizer, parameters: Sequence[Tensor]
        ) -> StepRunner:
            workload = self._create_workload(parameters)
            footprint = prepare_workload(workload, rules, batch_size)
            planner = Planner(footprint, rules, batch_size, guard, reporter.report, memory_fraction)
            return StepRunner(workload, [optimizer], planner)

        self.architecture_runner = create_runner(
            self.architecture_optimizer, [self.supernet.logits]
        )
        self.weight_runner = create_runner(self.sgd, self._weights)

    @contextmanager
    def activate(self) -> Iterator[None]:
        """Activate both step runners until the block ends."""
        self.network.requires_grad_()
        with (
            self.architecture_runner.enter_training_context(),
            self.weight_runner.enter_training_context(),
        ):
            yield

    @torch.no_grad()
    def copy_state_from(self, source: "SupernetTrainer", parent_ids: dict[int, int]) -> None:
        """Copy weights, statistics, momentum and logits. A new cell gets its parent's."""
        pairs = list(
            inheritance.match_tensor_slices(
                weight_transfer.collect_network_slices(source.network),
                weight_transfer.collect_network_slices(self.network),
                parent_ids,
            )
        )
        inheritance.copy_tensor_slices(pairs)
        states = {**source.sgd.state, **self.sgd.state}
        parameter_pairs = [pair for pair in pairs if pair[0].tensor in states]
        inheritance.copy_tensor_slices(
            parameter_pairs, lambda weight: states[weight]["momentum_buffer"]
        )
        logits = growth.append_parent_tables(source.get_logits(), parent_ids)
        self.supernet.logits.copy_(torch.from_numpy(logits))

    def _create_workload(self, parameters: Sequence[Tensor]) -> Workload:
        """Return the task's workload, in which only `parameters` get gradients."""
        workload, trained = self.module.workload, set(parameters)
        flags = [(parameter, parameter in trained) for parameter in self.network.parameters()]

        def compute_loss(*batch: Tensor) -> Tensor:
            for parameter, requires_grad in flags:
                parameter.requires_grad_(requires_grad)
            loss = workload.loss_fn(*batch)
            if self.supernet.logits in trained:
                return loss + (self.penalties * self.supernet.compute_mixtures()).sum()
            return loss

        return workload._replace(loss_fn=compute_loss)
