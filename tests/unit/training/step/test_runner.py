"""A step gives the same result under every plan, and after any out-of-memory error."""

import copy
import gc
import random

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy

from edgenas.device.guard import InsufficientMemoryError
from edgenas.training.step.plan import PlanRules
from tests.support.networks import BLOCKS, DEVICES, build_test_network
from tests.support.training_steps import OperatorRecorder, StepHarness, create_tiny_model

OOM_ERRORS = {
    "torch": torch.cuda.OutOfMemoryError("CUDA out of memory. Tried to allocate 20.00 MiB."),
    "nvml": RuntimeError(
        'NVML_SUCCESS == r INTERNAL ASSERT FAILED at "/opt/pytorch/c10/cuda/'
        'CUDACachingAllocator.cpp":838, please report a bug to PyTorch.'
    ),
    "driver": RuntimeError("CUDA driver error: out of memory"),
    "cublas": RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate`"),
    "python": MemoryError(),
}


@pytest.fixture(autouse=True)
def skip_garbage_collection(monkeypatch):
    """A full collection after each injected error would dominate these tests' run time."""
    monkeypatch.setattr(gc, "collect", lambda *_: 0)


def test_step_matches_plain_pytorch():
    model = create_tiny_model(nn.BatchNorm2d(8))
    harness = StepHarness(model).train_step()
    cross_entropy(model(harness.batch[0]), harness.batch[1]).backward()
    torch.optim.SGD(model.parameters(), lr=1).step()
    torch.testing.assert_close(harness.model.state_dict(), model.state_dict())


@pytest.mark.parametrize(("batch_size", "expected_amp"), [(32, "off"), (8192, "bf16")])
def test_prepare_workload_selects_cpu_bf16_only_for_large_steps(batch_size, expected_amp):
    rules = PlanRules(amp="bf16", amp_only_if_faster=True)
    harness = StepHarness(create_tiny_model(), batch_size, rules)
    assert harness.plan_changes[0].plan.amp == expected_amp


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("error_name", OOM_ERRORS)
def test_step_applies_exactly_one_update_after_a_random_oom(error_name, device, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    rng, model = random.Random(error_name), create_tiny_model(nn.BatchNorm2d(8), nn.Dropout(0.3))
    for trial in range(12):
        rules = PlanRules(device=device, amp=rng.choice(["off", "fp16"]), checkpointing=trial > 7)
        # A batch of 8 cannot be split, so every fallback plan must give identical results.
        reference, faulty = (StepHarness(model, 8, rules, uses_recipe=True) for _ in range(2))
        for seed in range(3):
            with OperatorRecorder() as reference_recorder:
                reference.train_step(seed)
            operator_count = len(reference_recorder.operators)
            # Every fourth trial fails near the end of the step, inside the optimizers.
            late_index = rng.randrange(operator_count * 9 // 10, operator_count)
            failure_index = late_index if trial % 4 == 0 else rng.randrange(operator_count)
            with OperatorRecorder(failure_index, OOM_ERRORS[error_name]) as faulty_recorder:
                faulty.train_step(seed)
            assert len(faulty_recorder.operators) > operator_count
        torch.testing.assert_close(faulty.get_state(), reference.get_state(), atol=0, rtol=0)


@pytest.mark.slow
def test_checkpointed_step_recovers_from_oom_at_every_operator():
    model, rules = create_tiny_model(nn.BatchNorm2d(8)), PlanRules(checkpointing=True)
    reference, faulty = (StepHarness(model, 8, rules).train_step() for _ in range(2))
    with OperatorRecorder() as recorder:
        reference.train_step()
    faulty.train_step()
    for failure_index in range(len(recorder.operators)):
        with OperatorRecorder(failure_index, OOM_ERRORS["torch"]):
            faulty.train_step()
        expected = reference.train_step().get_state()
        torch.testing.assert_close(faulty.get_state(), expected, atol=0, rtol=0)


def test_step_reduces_the_plan_after_oom_and_restores_it_later():
    reference, faulty = (StepHarness(create_tiny_model(), 64) for _ in range(2))
    with OperatorRecorder(20, OOM_ERRORS["nvml"]):
        faulty.train_step()
    torch.testing.assert_close(faulty.get_state(), reference.train_step().get_state())
    for seed in range(25):
        faulty.train_step(seed)
    initial, reduced, restored = faulty.plan_changes
    assert reduced.reason == "a memory allocation failed"
    assert restored.reason == "more memory became available"
    assert reduced.plan.micro_batch_size < initial.plan.micro_batch_size
    assert restored.plan == initial.plan


def test_runner_raises_after_persistent_oom_and_propagates_other_errors():
    harness = StepHarness(create_tiny_model(nn.BatchNorm2d(8)), 64)
    with pytest.raises(InsufficientMemoryError, match="smallest plan"):
        harness.runner.run_with_oom_retry(lambda: torch.empty(2**60, dtype=torch.uint8))
    assert harness.plan_changes[-1].plan.micro_batch_size == 8
    error = RuntimeError("illegal access")
    with pytest.raises(RuntimeError, match="illegal"), OperatorRecorder(9, error):
        harness.train_step()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("block", BLOCKS)
def test_channels_last_gradients_match_float64_gradients(block, device):
    def compute_gradients(network, images):
        network(images).square().sum().backward()
        grads = [weight.grad for weight in network.parameters() if weight.grad is not None]
        return torch.cat([grad.flatten() for grad in grads]).cpu().double()

    torch.manual_seed(0)
    network = build_test_network(block)
    images = torch.rand(6, 3, *network.input_size)
    expected = compute_gradients(copy.deepcopy(network).double(), images.double())
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        actual = compute_gradients(
            network.to(device, memory_format=torch.channels_last),
            images.to(device, memory_format=torch.channels_last),
        )
    assert (actual - expected).norm() < 0.01 * expected.norm()
