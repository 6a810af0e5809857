"""The batched supernet against the reference implementation in benchmarks/textbook_darts.py."""

import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from edgenas.algorithms.darts.weight_transfer import collect_network_slices
from edgenas.spaces.darts import inheritance
from edgenas.spaces.darts.layout import OPS, list_edges
from edgenas.spaces.depthwise import Depthwise
from tests.support.networks import DEVICES
from tests.support.supernets import (
    INPUT_SIZE,
    create_batch,
    create_layout,
    create_supernet_trainer,
    prune_randomly,
)

sys.path.append(str(Path(__file__).parents[4] / "benchmarks"))
import textbook_darts


def copy_to_reference(network, reference):
    """Copy the tensors of `network` into `reference`, and return the pairs of slices."""
    slices = inheritance.get_module_slices(reference.stem, None, "stem")
    slices |= inheritance.get_module_slices(reference.head, None, "head")
    for index, cell in enumerate(reference.cells):
        slices |= inheritance.get_adapter_slices(cell, index)
        for edge, ops in zip(list_edges(4), cell.edges, strict=True):
            for name, op in zip(OPS, ops, strict=True):
                slices |= inheritance.get_module_slices(op, index, (*edge, name))
    pairs = list(inheritance.match_tensor_slices(collect_network_slices(network), slices, {}))
    inheritance.copy_tensor_slices(pairs)
    return pairs


@given(
    st.sampled_from([3, 5, 7]),
    st.integers(1, 2),
    st.integers(1, 2),
    st.integers(1, 9),
    st.integers(1, 9),
)
def test_depthwise_gradients_match_conv2d(kernel, stride, dilation, height, width):
    conv = Depthwise(3, kernel, stride, dilation).double()
    x = torch.randn(2, 3, height, width, dtype=torch.float64, requires_grad=True)
    outputs = conv(x), nn.Conv2d.forward(conv, x)
    output_gradient = torch.randn_like(outputs[0])
    torch.testing.assert_close(
        *(torch.autograd.grad(output, (x, conv.weight), output_gradient) for output in outputs)
    )


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("algorithm", "is_pruned", "dtype"),
    [
        ("darts", False, torch.float64),
        ("xnas", True, torch.float64),
        ("darts", False, torch.float32),
    ],
)
def test_supernet_outputs_statistics_and_gradients_match_the_reference(
    algorithm, is_pruned, dtype, device
):
    """The supernet also runs in float32, which has other kernels. The reference is in float64."""

    def assert_close(actual, expected):
        tolerance = 1e-9 if dtype == torch.float64 else 0.01
        assert (actual - expected).norm() <= tolerance * (expected.norm() + 1e-3)

    torch.manual_seed(0)
    layout = create_layout(algorithm)
    trainer = create_supernet_trainer(
        algorithm, prune_randomly(layout) if is_pruned else layout, device
    )
    network, supernet = trainer.network.to(dtype), trainer.supernet
    reference = textbook_darts.Supernet(4, 4, 3).double().to(device)
    pairs = copy_to_reference(network, reference)
    nn.init.normal_(supernet.logits)
    logits = supernet.logits.detach().double().requires_grad_()
    mixtures = (logits.exp() * supernet.live) / (logits.exp() * supernet.live).sum(-1, keepdim=True)
    images = torch.rand(5, 3, *INPUT_SIZE, dtype=dtype, device=device)

    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        outputs = network(images)
        outputs.square().sum().backward()
    cell_mixtures = [mixtures[int(cell.reduces)] for cell in reference.cells]
    expected_outputs = reference(network.normalise(images).double(), cell_mixtures)
    assert_close(outputs, expected_outputs)
    mixtures.retain_grad()
    expected_outputs.square().sum().backward()
    logits_gradient = mixtures.grad * supernet.live if algorithm == "xnas" else logits.grad
    assert_close(supernet.logits.grad, logits_gradient)
    compared_count = 0
    for pair in pairs:
        if isinstance(pair[0].tensor, nn.Parameter):
            assert_close(*(tensor.grad[rows] for tensor, rows in pair))
            compared_count += pair[0].tensor[pair[0].rows].numel()
        else:
            assert_close(*(tensor[rows] for tensor, rows in pair))
    assert compared_count == trainer.weight_count
    assert is_pruned or compared_count == sum(tensor.numel() for tensor in reference.parameters())


@pytest.mark.slow
def test_search_steps_match_the_reference():
    """In float64, because such small batches amplify rounding errors."""
    trainer, batch = create_supernet_trainer("darts", batch_size=8), create_batch(8)
    reference_search = textbook_darts.Search(4, 4, 3, "cpu")
    for state in trainer.sgd.state.values():
        state["momentum_buffer"] = state["momentum_buffer"].double()
    network = trainer.network.double()
    network.normalise.register_forward_pre_hook(lambda layer, inputs: inputs[0].double())
    network.head[-1].weight.data *= 20  # so that the gradients are clipped
    pairs = copy_to_reference(network, reference_search.supernet.double())
    reference_search.alphas.data = trainer.supernet.logits.detach().clone()
    reference_batch = network.normalise(batch[0].permute(0, 3, 1, 2) / 255), batch[1]
    trainer.sgd.param_groups[0]["lr"].fill_(0.025)
    trainer.create_step_runners(lambda report: None)
    with trainer.activate():
        for _ in range(3):
            trainer.architecture_runner.run_step(lambda: batch, 0)
            trainer.weight_runner.run_step(lambda: batch, 0)
            reference_search.step(reference_batch, reference_batch)
    torch.testing.assert_close(trainer.supernet.logits, reference_search.alphas, atol=1e-6, rtol=0)
    for pair in pairs:
        torch.testing.assert_close(*(tensor.data[rows] for tensor, rows in pair), atol=1e-4, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("amp", ["bf16", "fp16"])
@pytest.mark.parametrize("algorithm", ["darts", "xnas"])
def test_weight_and_architecture_steps_learn_in_mixed_precision(algorithm, amp, device):
    trainer = create_supernet_trainer(algorithm, None, device, amp, cells=1, nodes=2, batch_size=6)
    trainer.sgd.param_groups[0]["lr"].fill_(0.05)
    if algorithm == "xnas":
        trainer.architecture_optimizer.param_groups[0]["lr"].fill_(0.1)
    trainer.create_step_runners(lambda report: None)
    batch, initial_logits, losses = create_batch(6, device), trainer.get_logits().copy(), []
    with trainer.activate():
        for _ in range(12):
            trainer.architecture_runner.run_step(lambda: batch, 0)
            losses.append(trainer.weight_runner.run_step(lambda: batch, 0).item())
    assert losses[-1] < 0.95 * losses[0]
    assert 0 < np.abs(trainer.get_logits() - initial_logits).max() < 1.2


def test_copy_state_from_drops_pruned_ops_and_preserves_outputs_and_momentum():
    old = create_supernet_trainer("ecopronas")
    nn.init.normal_(old.supernet.logits)
    for state in old.sgd.state.values():
        state["momentum_buffer"].normal_()
    new = create_supernet_trainer("ecopronas", prune_randomly(old.supernet.layout))
    new.copy_state_from(old, {})
    old.supernet.live.copy_(new.supernet.live)
    images = torch.rand(4, 3, *INPUT_SIZE)
    torch.testing.assert_close(new.network(images), old.network(images))
    momentum_count = sum(state["momentum_buffer"].numel() for state in new.sgd.state.values())
    assert momentum_count == new.weight_count < 0.7 * old.weight_count
    for source, target in inheritance.match_tensor_slices(
        collect_network_slices(old.network), collect_network_slices(new.network), {}
    ):
        if source.tensor in old.sgd.state:
            assert torch.equal(
                old.sgd.state[source.tensor]["momentum_buffer"][source.rows],
                new.sgd.state[target.tensor]["momentum_buffer"][target.rows],
            )
