import pytest
import torch
from torch import nn

from edgenas.training.optimizers.muon import Muon, orthogonalize


def create_muon(weights, preserve_scale=False):
    return Muon([{"params": weights, "lr": torch.tensor(0.1)}], 0.6, "off", preserve_scale)


def create_random_tensor(shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize("shape", [(16, 72), (48, 12)])
def test_orthogonalize_approximates_the_svd(shape):
    matrix = create_random_tensor(shape)
    u, _, vh = torch.linalg.svd(matrix, full_matrices=False)
    result = orthogonalize(matrix)
    assert torch.cosine_similarity(result.flatten(), (u @ vh).flatten(), dim=0) > 0.97
    assert 0.6 < torch.linalg.svdvals(result).min() <= torch.linalg.svdvals(result).max() < 1.3


@pytest.mark.parametrize("preserve_scale", [False, True])
@pytest.mark.parametrize("shape", [(4, 3, 3, 3), (4, 1, 3, 3)])
def test_muon_keeps_a_zero_weight_finite(shape, preserve_scale):
    weight = nn.Parameter(torch.zeros(shape))
    muon = create_muon([weight], preserve_scale)
    for grad in (torch.zeros(shape), create_random_tensor(shape), create_random_tensor(shape, 1)):
        weight.grad = grad
        muon.step()
        assert weight.isfinite().all()
    assert weight.any() != preserve_scale


def test_muon_skips_weights_without_a_gradient():
    initial = create_random_tensor((4, 3, 3, 3))
    unused, used, expected = (nn.Parameter(initial.clone()) for _ in range(3))
    muon = create_muon([unused, used])
    muon.step()
    used.grad, expected.grad = (create_random_tensor(initial.shape, 1) for _ in range(2))
    muon.step()
    create_muon([expected]).step()
    assert torch.equal(unused, initial) and unused not in muon.state
    assert torch.equal(used, expected) and not torch.equal(used, initial)


def test_muon_rejects_weights_that_are_not_4d():
    conv_weight, matrix = nn.Parameter(torch.ones(4, 3, 1, 1)), nn.Parameter(torch.ones(4, 3))
    with pytest.raises(ValueError, match=r"params\[1\] of group 0 has shape \(4, 3\)"):
        create_muon([conv_weight, matrix])
    muon = create_muon([conv_weight])
    with pytest.raises(ValueError, match="4-D"):
        muon.add_param_group({"params": [matrix], "lr": torch.tensor(0.1)})
    assert len(muon.param_groups) == 1
