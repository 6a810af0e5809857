"""Small models, footprints and fault injection for tests of the training step."""

import copy

import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils._python_dispatch import TorchDispatchMode

from edgenas.training.recipes import Recipe
from edgenas.training.step.footprint import Footprint, Workload
from edgenas.training.step.plan import PlanRules
from edgenas.training.step.planner import PlanChange, Planner
from edgenas.training.step.runner import StepRunner, prepare_workload
from tests.support.memory import MIB, create_fake_guard


def create_architecture(block="residual", side=96, width=16):
    """Return an edge architecture with a stem and four blocks."""
    stages = [
        {"width": width, "depth": 2, "block": block},
        {"width": 2 * width, "depth": 2, "block": block, "downsample": "pool"},
    ]
    return {"input_size": [side, side], "stem": {"width": width, "stride": 2}, "stages": stages}


def create_footprint(input_mib, inner_mib, has_batch_norm=True):
    input_bytes, inner_bytes = ([mib * MIB for mib in sizes] for sizes in (input_mib, inner_mib))
    return Footprint(
        "off", input_bytes, inner_bytes, 0, max(input_bytes), 1000, 1e6, MIB, has_batch_norm
    )


def create_tiny_model(*middle_layers):
    """Return two blocks, each with `middle_layers` between a convolution and a ReLU, and a head."""
    torch.manual_seed(0)
    blocks = [
        nn.Sequential(nn.Conv2d(channels, 8, 3), *copy.deepcopy(middle_layers), nn.ReLU())
        for channels in (3, 8)
    ]
    return nn.Sequential(*blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 4))


class StepHarness:
    """Trains a copy of a tiny model on one batch, with plain SGD or the recipe's optimizers.

    `images` is the batch, or the size of a random one.
    """

    def __init__(
        self,
        model: nn.Module,
        images: int | torch.Tensor = 23,
        rules: PlanRules | None = None,
        uses_recipe: bool = False,
    ) -> None:
        rules = rules or PlanRules()
        self.model = copy.deepcopy(model)
        self.plan_changes: list[PlanChange] = []
        if isinstance(images, int):
            images = torch.rand(images, 3, 8, 8, generator=torch.Generator().manual_seed(1))
        self.batch = images.to(rules.device), torch.arange(len(images), device=rules.device) % 4
        workload = Workload(
            self.model,
            list(self.model[:2]),
            lambda inputs, labels: cross_entropy(self.model(inputs), labels),
            [tensor[:2] for tensor in self.batch],
        )
        footprint = prepare_workload(workload, rules, len(images))
        if uses_recipe:
            self.optimizers = Recipe().create_optimizers(self.model, footprint.amp, 100)
        else:
            self.optimizers = [torch.optim.SGD(self.model.parameters(), lr=1)]
        guard = create_fake_guard()
        planner = Planner(footprint, rules, len(images), guard, self.plan_changes.append)
        self.runner = StepRunner(workload, self.optimizers, planner)

    def train_step(self, seed: int = 0) -> "StepHarness":
        with self.runner.enter_training_context():
            self.runner.run_step(lambda: (self.batch[0].roll(seed, 0), self.batch[1]), seed)
        return self

    def get_optimizer_states(self) -> list[dict]:
        return [optimizer.state_dict()["state"] for optimizer in self.optimizers]

    def get_state(self) -> list:
        """Return the state of the model, the optimizers and the loss scaler."""
        scaler_state = self.runner.updater.scaler.state_dict()
        return [self.model.state_dict(), self.get_optimizer_states(), scaler_state]


def train_one_step(model, images=23, rules=None):
    """Return the state dict of a copy of `model` after one SGD step."""
    return StepHarness(model, images, rules).train_step().model.state_dict()


class OperatorRecorder(TorchDispatchMode):
    """Records each ATen operator that runs, and raises `error` from the one at `failure_index`."""

    def __init__(self, failure_index=None, error=None):
        super().__init__()
        self.operators, self._failure_index, self._error = [], failure_index, error

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        # Profiler markers allocate nothing, and torch suppresses their errors.
        if operator.namespace == "aten":
            self.operators.append(operator)
            if len(self.operators) - 1 == self._failure_index:
                raise copy.copy(self._error)
        return operator(*args, **(kwargs or {}))
