import pytest
import torch

from edgenas.core.records import StepPlan
from edgenas.spaces.registry import parse_architecture
from edgenas.tasks.classification.training import create_workload
from edgenas.training.step.update import Updater
from tests.support.networks import build_test_network


def test_auxiliary_output_has_loss_weight_0_4():
    network, images = build_test_network("darts").eval(), torch.rand(2, 3, 13, 21)
    weighted = network.compute_weighted_outputs(images)
    assert [weight for weight, _ in weighted] == [1, 0.4]
    torch.testing.assert_close(weighted[0][1], network(images))


def test_drop_path_drops_per_image_preserves_the_mean_and_skips_identities():
    wiring = {"edges": [["avg_pool_3x3", 0], ["skip_connect", 1]], "concat": [2]}
    features = parse_architecture({"space": "darts", "channels": 2, "cells": [wiring]}).build()
    cell = features.blocks[1]
    cell.earlier = cell.previous = torch.nn.Identity()
    for progress, epochs, keep in [(0.5, 600, 0.9), (1, 25, 0.95), (1, 600, 0.8)]:
        features.update_schedule(progress, epochs)
        assert features.keep == pytest.approx(keep)
    torch.manual_seed(0)
    outputs = cell(torch.ones(4000, 2, 3, 3), torch.full((4000, 2, 3, 3), 10), features.keep)
    assert outputs.unique().tolist() == [10, 11.25] and not outputs.std(dim=(1, 2, 3)).any()
    assert outputs.mean() == pytest.approx(11, abs=0.03)


def test_activation_checkpointing_reproduces_drop_path_masks():
    def compute_gradients(block_count):
        network = build_test_network("darts")
        network.features.update_schedule(1, 600)
        workload = create_workload(network)
        torch.manual_seed(0)
        pixels = torch.randint(256, (8, 13, 21, 3), dtype=torch.uint8)
        batch = pixels, torch.arange(8) % 5, torch.zeros((8, 1, 34), dtype=torch.int64)
        plan = StepPlan(micro_batch_size=8, checkpointed_blocks=block_count)
        Updater(workload, [], "cpu", "off").apply_update(plan, batch)
        return [weight.grad for weight in network.parameters()]

    torch.testing.assert_close(compute_gradients(9), compute_gradients(0))
