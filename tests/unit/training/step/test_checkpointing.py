import pytest
import torch
from torch import nn

from edgenas.training.step.plan import PlanRules
from tests.support.networks import DEVICES
from tests.support.training_steps import StepHarness, create_tiny_model, train_one_step


@pytest.mark.parametrize("device", DEVICES)
def test_checkpointing_preserves_weights_statistics_and_dropout_masks(device):
    model = create_tiny_model(nn.BatchNorm2d(8), nn.Dropout(0.5))
    expected, checkpointed = (
        train_one_step(model, rules=PlanRules(device=device, checkpointing=is_enabled))
        for is_enabled in (False, True)
    )
    torch.testing.assert_close(checkpointed, expected)


def test_checkpointing_recomputes_only_the_planned_blocks():
    harness, called_blocks = StepHarness(create_tiny_model()), []
    for index in (0, 1):
        harness.model[index][0].register_forward_hook(lambda *_, i=index: called_blocks.append(i))
    planner = harness.runner.planner
    planner.plan = planner.plan.model_copy(update={"checkpointed_blocks": 1})
    harness.train_step()
    assert called_blocks == [0, 1, 0]
