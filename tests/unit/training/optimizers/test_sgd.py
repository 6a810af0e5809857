import pytest
import torch
from torch import nn

from edgenas.training.optimizers.sgd import create_clipped_sgd


@pytest.mark.parametrize(("gradient_norm", "expected_step_norm"), [(2, 2), (50, 5)])
def test_clipped_sgd_limits_the_norm_and_skips_missing_gradients(gradient_norm, expected_step_norm):
    unused, used = nn.Parameter(torch.ones(4)), nn.Parameter(torch.zeros(4))
    sgd = create_clipped_sgd([unused, used])
    sgd.param_groups[0]["lr"].fill_(1)
    sgd.step()  # no parameter has a gradient
    used.grad = torch.full((4,), gradient_norm / 2)
    sgd.step()
    assert used.norm().item() == pytest.approx(expected_step_norm)
    assert torch.equal(unused, torch.ones(4))
