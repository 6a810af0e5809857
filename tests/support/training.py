"""In-memory examples, and the objects that a training needs."""

from typing import NamedTuple

import numpy as np
import torch

from edgenas.data.loader import BatchLoader
from edgenas.data.pixels import Examples
from edgenas.data.targets import Targets
from edgenas.execution.job_trainer import JobTrainer
from edgenas.tasks.classification.spec import ClassificationSpec
from edgenas.tasks.classification.task import ClassificationTask
from edgenas.training.module import TrainingSetup
from edgenas.training.step.plan import PlanRules
from edgenas.training.trainer import TrainingResources
from tests.support.memory import create_fake_guard

SMALL_ARCHITECTURE = {
    "input_size": [12, 12],
    "stem": {"width": 16, "stride": 2},
    "stages": [{"width": 16, "block": "residual"}, {"width": 16, "block": "depthwise"}],
}


class FixedExampleSource(NamedTuple):
    """An ExampleSource with one image size."""

    train: Examples
    val: Examples

    def get_train_examples(self, size):
        return self.train

    def get_val_examples(self, size):
        return self.val


def create_examples(pixels, labels, annotations=()):
    return Examples(pixels, np.arange(len(labels)), Targets(np.asarray(labels), annotations))


def create_gradient_examples(count, seed, axis=1):
    """Return 12x12 images of two classes: brightness rises or falls along the NHWC `axis`."""
    rng, labels = np.random.default_rng(seed), np.arange(count) % 2
    ramp = np.linspace(-60, 60, 12).reshape([12 if index == axis else 1 for index in range(4)])
    pixels = rng.normal(128, 20, (count, 12, 12, 3)) + ramp * (2 * labels - 1).reshape(-1, 1, 1, 1)
    return create_examples(pixels.clip(0, 255).astype(np.uint8), labels)


def create_resources(rules=None, guard=None):
    rules = rules or PlanRules()
    loader = BatchLoader(torch.device(rules.device))
    return TrainingResources(rules, guard or create_fake_guard(), loader)


def create_training_setup(train_examples, val_examples, **fields):
    return TrainingSetup({}, train_examples, val_examples, "cpu", create_fake_guard(), **fields)


def create_classification_module(network, train_examples, val_examples, **fields):
    """Return the TrainingModule of `network`. `fields` are those of TrainingSetup."""
    task = ClassificationTask(ClassificationSpec(class_count=network.head[-1].out_features))
    setup = create_training_setup(train_examples, val_examples, **fields)
    return task.create_training_module(network, setup)


def create_job_trainer(train_examples, val_examples):
    images = FixedExampleSource(train_examples, val_examples)
    return JobTrainer(create_fake_guard(), create_resources(), images)
