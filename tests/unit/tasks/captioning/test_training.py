import time
from dataclasses import replace

import pytest
import safetensors.torch
import torch

from edgenas.core.records import Schedule
from edgenas.data.pixels import PixelFile
from edgenas.execution.jobs import InitialWeights, TrainJob
from edgenas.tasks.captioning.spec import CaptioningSpec
from edgenas.training.trainer import TrainingCallbacks
from tests.support.networks import build_classifier
from tests.support.training import (
    SMALL_ARCHITECTURE,
    create_examples,
    create_gradient_examples,
    create_job_trainer,
)

pytestmark = pytest.mark.slow

CAPTIONS = [["it gets darker towards the bottom"], ["the lower edge is the brighter one"]]


@pytest.fixture
def run_job(tmp_path, monkeypatch):
    """A function that trains a captioner on 48 images, and validates it on 16."""
    monkeypatch.setenv("EDGENAS_CACHE", str(tmp_path / "cache"))
    images = create_gradient_examples(64, 0)
    (tmp_path / "pixels").write_bytes(images.pixels.tobytes())
    captions = [CAPTIONS[label] for label in images.labels]
    examples = create_examples(images.pixels, images.labels, captions)
    examples = replace(examples, pixels=PixelFile(tmp_path / "pixels", (12, 12)))
    trainer = create_job_trainer(examples.select(slice(48)), examples.select(slice(48, None)))

    def run(fine_tune, source, weights, callbacks=None, **schedule):
        options = {"fine_tune": fine_tune, "decoder_size": 16}
        job = TrainJob(
            task=CaptioningSpec.from_targets([], examples.targets, options),
            architecture=SMALL_ARCHITECTURE,
            schedule=Schedule(batch_size=16, **schedule),
            initial_weights=InitialWeights(source=source, tensors=weights),
        )
        return trainer.run(job, callbacks or TrainingCallbacks())

    return run


@pytest.fixture(scope="module")
def backbone_weights():
    return build_classifier(SMALL_ARCHITECTURE, 2).dump_weights()


@pytest.mark.parametrize("fine_tune", [False, True])
def test_captioner_continues_from_its_own_weights(run_job, backbone_weights, fine_tune):
    reports = []
    callbacks = TrainingCallbacks(on_epoch=reports.append)
    first = run_job(
        fine_tune, "backbone", backbone_weights, callbacks, epochs=8, test_transforms=True
    )
    assert first.details.keys() == {"grid", "bleu", "examples"}
    assert first.details["bleu"][3] == max(report.val_bleu4 for report in reports)
    assert not any(report.mirror for report in reports)

    # Values that initialization would replace, and that training changes little or not at all.
    before = safetensors.torch.load(first.weights)
    before["head.standardise.variance"] *= 1.01
    before["decoder.predict.1.bias"] += 5
    second = run_job(fine_tune, "model", safetensors.torch.save(before), epochs=2)
    after = safetensors.torch.load(second.weights)
    assert torch.equal(after["head.standardise.variance"], before["head.standardise.variance"])
    assert (after["decoder.predict.1.bias"] - before["decoder.predict.1.bias"]).abs().max() < 0.1
    assert second.score.loss < first.score.loss


def test_frozen_captioner_is_scored_without_training(run_job, backbone_weights):
    trained = run_job(False, "backbone", backbone_weights, epochs=1)
    rescored = run_job(False, "model", trained.weights, epochs=0)
    assert (rescored.weights, rescored.score.loss) == (trained.weights, trained.score.loss)


def test_feature_caching_counts_towards_the_time_limit(run_job, backbone_weights, monkeypatch):
    """Caching reports progress once, which takes 90 s. Each step then takes 1 s."""
    now_s, durations_s = 0.0, iter([90])

    def advance_clock(progress):
        nonlocal now_s
        now_s += next(durations_s, 1)

    monkeypatch.setattr(time, "monotonic", lambda: now_s)
    callbacks = TrainingCallbacks(on_step=advance_clock)
    result = run_job(False, "backbone", backbone_weights, callbacks, epochs=1000, seconds=95)
    assert result.score.epochs == 2
