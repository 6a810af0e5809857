import numpy as np
import pytest
import torch
from torch.nn import functional

from edgenas.core.records import PaperRecipe, Schedule
from edgenas.data.loader import BatchLoader, to_network_input
from edgenas.execution.jobs import InitialWeights, Teacher, TrainJob
from edgenas.tasks.classification.spec import ClassificationSpec
from edgenas.training.trainer import TrainingCallbacks
from tests.support.networks import build_classifier
from tests.support.training import (
    SMALL_ARCHITECTURE,
    create_classification_module,
    create_examples,
    create_gradient_examples,
    create_job_trainer,
)

PAPER = PaperRecipe(learning_rate=0.1, decay="linear", weight_decay=0, label_smoothing=0.3)


@pytest.mark.parametrize(("paper", "label_smoothing"), [(None, 0.1), (PAPER, 0.3)])
def test_validate_averages_the_smoothed_loss_over_classes(paper, label_smoothing):
    labels = np.repeat([0, 1, 3], [20, 8, 2])
    examples = create_examples(create_gradient_examples(30, 0).pixels, labels)
    network = build_classifier(SMALL_ARCHITECTURE, 4)
    module = create_classification_module(network, examples, examples, paper=paper)
    result = module.validate(examples, BatchLoader(torch.device("cpu")), batch_size=8)
    assert network.training
    logits = network.eval()(to_network_input(torch.from_numpy(examples.pixels)))
    targets = torch.from_numpy(labels)
    class_losses = [
        functional.cross_entropy(
            logits[targets == label], targets[targets == label], label_smoothing=label_smoothing
        ).item()
        for label in (0, 1, 3)
    ]
    assert result.loss == pytest.approx(np.mean(class_losses), rel=1e-5)


@pytest.mark.slow
def test_train_job_learns_from_its_teacher_and_continues_from_its_weights():
    train_examples, val_examples = create_gradient_examples(128, 0), create_gradient_examples(40, 1)

    def run_job(examples, epochs=4, **fields):
        job = TrainJob(
            task=ClassificationSpec(class_count=2),
            architecture=SMALL_ARCHITECTURE,
            schedule=Schedule(epochs=epochs, batch_size=16),
            **fields,
        )
        return create_job_trainer(examples, val_examples).run(job, TrainingCallbacks())

    trained = run_job(train_examples)
    assert trained.score.error == 0 and trained.details == {"confusion": [(0, 0, 20), (1, 1, 20)]}

    mislabeled = create_examples(train_examples.pixels, 1 - train_examples.labels)
    teacher = Teacher(architecture=SMALL_ARCHITECTURE, weights=trained.weights)
    assert run_job(mislabeled).score.error > 0.9
    assert run_job(mislabeled, teacher=teacher).score.error < 0.1

    initial_weights = InitialWeights(source="model", tensors=trained.weights)
    rescored = run_job(train_examples, 0, initial_weights=initial_weights, previous_epochs=4)
    assert (rescored.score.error, rescored.score.epochs, rescored.seconds_per_image) == (0, 4, None)
