import copy

import pytest
import torch
from torch import nn

from edgenas.training.step.plan import PlanRules
from tests.support.networks import DEVICES
from tests.support.training_steps import (
    OperatorRecorder,
    StepHarness,
    create_tiny_model,
    train_one_step,
)


@pytest.mark.parametrize("micro_batch_size", [2, 5, 22])
def test_micro_batched_update_matches_unsplit_update(micro_batch_size):
    model, rules = create_tiny_model(), PlanRules(max_micro_batch_size=micro_batch_size)
    torch.testing.assert_close(train_one_step(model, rules=rules), train_one_step(model))


def test_micro_batched_update_preserves_batch_norm_momentum():
    model = create_tiny_model(nn.BatchNorm2d(8))
    images = torch.rand(1, 3, 8, 8).repeat(23, 1, 1, 1)
    expected, actual = (
        train_one_step(model, images, PlanRules(max_micro_batch_size=size)) for size in (None, 6)
    )
    torch.testing.assert_close(actual["0.1.running_mean"], expected["0.1.running_mean"])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("amp", ["bf16", "fp16"])
def test_mixed_precision_update_approximates_fp32_update(amp, device):
    model = create_tiny_model()
    mixed, fp32 = (
        train_one_step(model, rules=PlanRules(device=device, amp=mode)) for mode in (amp, "off")
    )
    torch.testing.assert_close(mixed, fp32, atol=3e-3, rtol=0)
    assert not torch.equal(mixed["4.weight"], fp32["4.weight"])


@pytest.mark.parametrize("device", DEVICES)
def test_muon_unscales_gradients_and_skips_an_overflow(device):
    scaled, fp32 = (
        StepHarness(create_tiny_model(), 23, PlanRules(device=device, amp=amp), uses_recipe=True)
        for amp in ("fp16", "off")
    )
    muon_states = [harness.train_step().get_optimizer_states()[0] for harness in (scaled, fp32)]
    torch.testing.assert_close(*muon_states, atol=1e-3, rtol=0)
    expected = copy.deepcopy(scaled.get_optimizer_states())
    scaled.runner.updater.scaler.update(1e30)
    torch.testing.assert_close(scaled.train_step().get_optimizer_states(), expected, atol=0, rtol=0)
    assert scaled.runner.updater.scaler.get_scale() < 1e30


@pytest.mark.parametrize("amp", ["off", "bf16", "fp16"])
def test_update_reads_no_tensor_value_on_the_host(amp):
    model, rules = create_tiny_model(nn.BatchNorm2d(8)), PlanRules(amp=amp, max_micro_batch_size=16)
    harness = StepHarness(model, 32, rules, uses_recipe=True).train_step()
    with OperatorRecorder() as recorder:
        harness.train_step()
    sync_tags = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
    assert [operator for operator in recorder.operators if sync_tags & set(operator.tags)] == []
    assert any("_fused_adam" in str(operator) for operator in recorder.operators)


@pytest.mark.cuda
@pytest.mark.parametrize("amp", ["off", "bf16", "fp16"])
def test_update_never_synchronizes_with_the_gpu(amp):
    model, rules = create_tiny_model(nn.BatchNorm2d(8)), PlanRules(device="cuda", amp=amp)
    harness = StepHarness(model, 32, rules, uses_recipe=True)
    harness.train_step()
    torch.cuda.set_sync_debug_mode("error")
    try:
        loss = harness.runner.updater.apply_update(harness.runner.planner.plan, harness.batch)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert loss.isfinite()
