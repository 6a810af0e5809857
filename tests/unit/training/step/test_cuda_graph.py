import contextlib
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from edgenas.training.recipes import Recipe
from edgenas.training.step import cuda_graph
from edgenas.training.step.plan import PlanRules
from tests.support.networks import DEVICES
from tests.support.training_steps import StepHarness, create_tiny_model


class FakeCudaGraph(TorchDispatchMode):
    """A CUDA graph's semantics on the CPU.

    A capture changes no tensor. A replay runs the captured operators on the same memory, with the
    Python values from the time of the capture.
    """

    def __init__(self):
        super().__init__()
        self._calls, self._snapshots = [], []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        inputs = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        self._snapshots += [(tensor, tensor.clone()) for tensor in inputs]
        result = operator(*args, **(kwargs or {}))
        if operator.namespace == "aten":
            self._calls.append((operator, args, kwargs or {}, result))
        return result

    @contextlib.contextmanager
    def capture_operators(self, stream):
        with self:
            yield
        for tensor, snapshot in reversed(self._snapshots):
            if 0 not in tensor.stride():
                tensor.data.copy_(snapshot)

    @torch.no_grad()
    def replay(self):
        for operator, args, kwargs, result in self._calls:
            outputs = tree_leaves(operator(*args, **kwargs))
            for captured, output in zip(tree_leaves(result), outputs, strict=True):
                if isinstance(captured, torch.Tensor) and captured.data_ptr() != output.data_ptr():
                    captured.data.copy_(output)


def install_fake_cuda(monkeypatch):
    stream = SimpleNamespace(wait_stream=lambda other: None)
    cuda = SimpleNamespace(
        CUDAGraph=FakeCudaGraph,
        graph=FakeCudaGraph.capture_operators,
        current_stream=lambda: stream,
        stream=contextlib.nullcontext,
    )
    monkeypatch.setattr(cuda_graph, "torch", SimpleNamespace(cuda=cuda))
    monkeypatch.setattr(cuda_graph, "_get_capture_stream", lambda: stream)


def train_eight_steps(rules):
    """Return the final state with the losses, and the number of forward passes run in Python."""
    harness = StepHarness(create_tiny_model(nn.BatchNorm2d(8)), 32, rules, uses_recipe=True)
    (images, labels), forward_calls, losses = harness.batch, [], []
    harness.model.register_forward_hook(lambda *_: forward_calls.append(None))
    with harness.runner.enter_training_context():
        for seed in range(8):
            Recipe().set_learning_rates(harness.optimizers, seed / 8)
            losses.append(harness.runner.run_step(lambda s=seed: (images.roll(s, 0), labels), seed))
    return [harness.get_state(), losses], len(forward_calls)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("amp", ["off", "fp16"])
def test_graphed_update_uses_new_batches_and_learning_rates(device, amp, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    if device == "cpu":
        install_fake_cuda(monkeypatch)
    rules = PlanRules(device=device, amp=amp, max_micro_batch_size=16)
    eager, eager_pass_count = train_eight_steps(rules)
    graphed, graphed_pass_count = train_eight_steps(rules.model_copy(update={"cuda_graphs": True}))
    torch.testing.assert_close(graphed, eager)
    assert (eager_pass_count, graphed_pass_count) == (16, 8)
