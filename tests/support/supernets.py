"""Small supernets, layouts and latency budgets."""

import numpy as np
import torch

from edgenas.algorithms.darts.budget import LatencyBudget
from edgenas.algorithms.darts.config import SUPERNET_CONFIGS
from edgenas.algorithms.darts.initial_layout import create_initial_layout
from edgenas.algorithms.darts.supernet_trainer import SupernetTrainer
from edgenas.spaces.darts.costs import WORK_FAMILIES
from edgenas.spaces.darts.layout import OPS
from edgenas.tasks.classification.spec import ClassificationSpec
from edgenas.tasks.classification.task import ClassificationTask
from edgenas.training.step.plan import PlanRules
from tests.support.training import create_examples, create_resources, create_training_setup

CLASS_COUNT, INPUT_SIZE = 3, (9, 8)
TASK = ClassificationTask(ClassificationSpec(class_count=CLASS_COUNT))
SLOWEST_OP = OPS.index("sep_conv_5x5")


def create_config(algorithm, **changes):
    return SUPERNET_CONFIGS[algorithm].model_copy(update={"channels": 4, **changes})


def create_layout(algorithm, cells=4):
    return create_initial_layout(create_config(algorithm), INPUT_SIZE, cells)


def create_batch(count, device="cpu"):
    """Return random pixels, their labels, and augmentation indices that change nothing."""
    generator = torch.Generator().manual_seed(0)
    pixels = torch.randint(256, (count, *INPUT_SIZE, 3), dtype=torch.uint8, generator=generator)
    indices = torch.cat([torch.arange(side) for side in INPUT_SIZE]).expand(count, 1, -1)
    return [tensor.to(device) for tensor in (pixels, torch.arange(count) % CLASS_COUNT, indices)]


def create_random_setup(count):
    pixels, labels, _ = create_batch(count)
    examples = create_examples(pixels.numpy(), labels.numpy())
    return create_training_setup(examples, examples)


def create_supernet_trainer(algorithm, layout=None, device="cpu", amp="off", **changes):
    config = create_config(algorithm, **{"cells": 4, **changes})
    resources = create_resources(PlanRules(device=device, amp=amp, cuda_graphs=device == "cuda"))
    layout = layout or create_initial_layout(config, INPUT_SIZE)
    return SupernetTrainer(layout, config, TASK, create_random_setup(6), resources, 0)


def prune_randomly(layout, seed=0):
    """Return `layout` with about half its ops, and at least one other than `none` on each edge."""
    live = np.random.default_rng(seed).random(np.shape(layout.live)) < 0.5
    live[..., 1] |= ~live[..., 1:].any(axis=-1)
    return layout.replace_live_ops(live)


def create_budget(limit_ms):
    coefficients_ms = [1e-2 if family == "calls" else 1e-6 for family in WORK_FAMILIES]
    return LatencyBudget(limit_ms=limit_ms, coefficients_ms=coefficients_ms, max_skips=2)


def create_slow_logits(layout, seed=0):
    """Return random logits that favor the slowest op."""
    noise = np.random.default_rng(seed).normal(size=np.shape(layout.live))
    return noise + 3 * (np.arange(len(OPS)) == SLOWEST_OP)
