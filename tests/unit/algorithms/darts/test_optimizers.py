import math

import pytest
import torch

from edgenas.algorithms.darts.optimizers import ExponentiatedGradient, compute_exponentiated_lr
from tests.support.supernets import INPUT_SIZE, create_supernet_trainer


def test_exponentiated_lr_matches_the_xnas_paper():
    assert compute_exponentiated_lr(7_500_000) == pytest.approx(7.4e-4, abs=1e-5)
    assert compute_exponentiated_lr(2_500_000) == pytest.approx(1.3e-3, abs=2e-5)


def test_exponentiated_gradient_scales_and_clips_rewards():
    logits = torch.tensor([1.0, 2.0, 4.0]).log().requires_grad_()
    optimizer = ExponentiatedGradient(logits, batch_size=16)
    optimizer.param_groups[0]["lr"].fill_(math.log(4))
    logits.grad = torch.tensor([-0.125, 0.3, 0.0])  # rewards of 1/2, -1 after clipping, and 0
    optimizer.step()
    assert logits.exp().tolist() == pytest.approx([2, 0.5, 4])


@pytest.mark.slow
@pytest.mark.parametrize(("algorithm", "adam_lr"), [("darts", 0.2), ("xnas", None)])
@pytest.mark.parametrize("best_op", [1, 3, 6])
def test_architecture_optimizer_recovers_a_known_best_op(algorithm, adam_lr, best_op):
    """The target is the supernet's own output with only `best_op` on each edge."""
    trainer = create_supernet_trainer(algorithm, cells=1, nodes=1, adam_learning_rate=adam_lr)
    supernet, optimizer = trainer.supernet.requires_grad_(False), trainer.architecture_optimizer
    images = torch.rand(16, 3, *INPUT_SIZE, generator=torch.Generator().manual_seed(0))
    supernet.logits[..., best_op] = 50
    target = supernet(images)
    supernet.logits.zero_().requires_grad_()
    if algorithm == "xnas":
        optimizer.param_groups[0]["lr"].fill_(compute_exponentiated_lr(30))
    for _ in range(30):
        (supernet(images) - target).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    assert trainer.get_mixtures()[1].argmax(axis=1).tolist() == [best_op] * 2
