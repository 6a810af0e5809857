import numpy as np
import pytest
import torch

from edgenas.core.records import StepPlan
from edgenas.tasks.classification.training import create_workload
from edgenas.training.step.plan import PlanRules
from edgenas.training.step.runner import prepare_workload
from edgenas.training.step.update import Updater
from tests.support.networks import build_classifier
from tests.support.training_steps import create_architecture

CLASS_COUNT = 3


@pytest.mark.slow
@pytest.mark.parametrize("block", ["plain", "residual", "depthwise"])
@pytest.mark.parametrize(
    ("amp", "checkpoint_count"), [("off", 0), ("off", 2), ("bf16", 0), ("bf16", 5)]
)
def test_predicted_peak_bounds_the_profiled_peak(block, amp, checkpoint_count):
    workload = create_workload(build_classifier(create_architecture(block), CLASS_COUNT))
    footprint = prepare_workload(workload, PlanRules(amp=amp), 8)
    predicted_bytes = 8 * footprint.compute_peak_bytes()[checkpoint_count]
    pixels = torch.zeros((8, 96, 96, 3), dtype=torch.uint8)
    batch = pixels, torch.zeros(8).long(), torch.zeros((8, 1, 192)).long()
    plan = StepPlan(amp=amp, micro_batch_size=8, checkpointed_blocks=checkpoint_count)
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, profile_memory=True) as profiler:
        Updater(workload, [], "cpu", "off").apply_update(plan, batch)
    events = sorted(profiler.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    peak_bytes = np.cumsum([event.nbytes() for event in events if event.name() == "[memory]"]).max()
    assert 0.95 * peak_bytes < predicted_bytes < 1.6 * peak_bytes


def test_measuring_a_footprint_leaves_the_weights_unchanged():
    network = build_classifier(create_architecture(), CLASS_COUNT)
    expected = network.dump_weights()
    prepare_workload(create_workload(network), PlanRules(), 32)
    assert network.dump_weights() == expected
