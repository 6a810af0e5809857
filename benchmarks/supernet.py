"""Time a first-order DARTS search step against the textbook implementation.

Usage: python benchmarks/supernet.py [--profile cuda] [--cells 8 --channels 16 --batch-size 32]

A step is one architecture update and then one weight update. The two implementations alternate for
--turns rounds, with their own allocator settings. The edgenas step includes the memory guard, the
rollback copy and augmentation.
"""

import argparse
import time
from functools import partial

import numpy as np
import textbook_darts
import torch

from edgenas.algorithms.darts.config import SUPERNET_CONFIGS
from edgenas.algorithms.darts.initial_layout import create_initial_layout
from edgenas.algorithms.darts.supernet_trainer import SupernetTrainer
from edgenas.data.augmentation import Augmentation
from edgenas.data.loader import BatchLoader
from edgenas.data.pixels import Examples
from edgenas.data.targets import Targets
from edgenas.device.detection import detect_machine
from edgenas.device.guard import GuardSettings
from edgenas.device.profiles import load_profile
from edgenas.report.formatting import describe_plan
from edgenas.tasks.classification.spec import ClassificationSpec
from edgenas.tasks.classification.task import ClassificationTask
from edgenas.training.module import TrainingSetup
from edgenas.training.plan_reporting import PlanReport
from edgenas.training.step.guards import create_memory_guards
from edgenas.training.step.plan import create_plan_rules
from edgenas.training.trainer import TrainingResources

INPUT_SIZE, CLASS_COUNT = (32, 32), 10
TASK = ClassificationTask(ClassificationSpec(class_count=CLASS_COUNT))


def time_steps(step, device):
    """Return the seconds of several calls of `step`, after a warm-up."""
    warmup_count, timed_count = (5, 10) if device == "cuda" else (1, 2)
    times_s = []
    for _ in range(warmup_count + timed_count):
        start_s = time.perf_counter()
        step()
        if device == "cuda":
            torch.cuda.synchronize()
        times_s.append(time.perf_counter() - start_s)
    return times_s[warmup_count:]


def create_trainer(config, examples, rules, guard):
    resources = TrainingResources(rules, guard, BatchLoader(torch.device(rules.device)))
    setup = TrainingSetup({}, examples, examples, rules.device, guard)
    layout = create_initial_layout(config, INPUT_SIZE)
    trainer = SupernetTrainer(layout, config, TASK, setup, resources, seed=0)
    trainer.sgd.param_groups[0]["lr"].fill_(0.025)
    return trainer


def run_search_step(trainer, batch):
    for runner in (trainer.architecture_runner, trainer.weight_runner):
        runner.run_step(lambda: batch, 0)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--profile", default="cpu")
    for name, default in [("cells", 8), ("channels", 16), ("batch-size", 32), ("turns", 4)]:
        parser.add_argument(f"--{name}", type=int, default=default)
    options, machine = vars(parser.parse_args()), detect_machine()
    profile, round_count = load_profile(options.pop("profile")), options.pop("turns")
    config = SUPERNET_CONFIGS["darts"].model_copy(update=options)
    rules, guard_settings = create_plan_rules(profile, machine), GuardSettings(profile.memory.share)
    device, batch_size, rng = rules.device, config.batch_size, np.random.default_rng(0)

    pixels = rng.integers(256, size=(batch_size, *INPUT_SIZE, 3), dtype=np.uint8)
    labels = rng.integers(CLASS_COUNT, size=batch_size)
    augmentation_indices = Augmentation(shift=1 / 8).sample(batch_size, INPUT_SIZE, rng).indices
    examples = Examples(pixels, np.arange(batch_size), Targets(labels))
    batch = [torch.from_numpy(array).to(device) for array in (pixels, labels, augmentation_indices)]
    textbook_batch = (batch[0].permute(0, 3, 1, 2) / 255).contiguous(), batch[1]
    textbook = textbook_darts.Search(config.cells, config.channels, CLASS_COUNT, device)

    textbook_times_s, edgenas_times_s, plans = [], [], list[PlanReport]()
    for _ in range(round_count):
        textbook_step = partial(textbook.step, textbook_batch, textbook_batch)
        textbook_times_s += time_steps(textbook_step, device)
        with create_memory_guards(device, machine.is_jetson, guard_settings) as guards:
            trainer = create_trainer(config, examples, rules, guards.training)
            trainer.create_step_runners(plans.append)
            with trainer.activate():
                edgenas_times_s += time_steps(partial(run_search_step, trainer, batch), device)
            guards.training.release_caches()
    print(torch.cuda.get_device_name() if device == "cuda" else machine.cpu)
    for name, times_s in [("Textbook", textbook_times_s), ("edgenas", edgenas_times_s)]:
        print(f"{name}: {np.median(times_s):.3f} s ({min(times_s):.3f} to {max(times_s):.3f})")
    speedup = np.median(textbook_times_s) / np.median(edgenas_times_s)
    print(f"{speedup:.2f}x, for a target of 4x, in {describe_plan(plans[-1].model_dump())}")


if __name__ == "__main__":
    main()
