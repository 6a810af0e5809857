"""Evaluating an export's predictors on the splits, and the regression test between them."""

import shutil
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest

from edgenas import EdgenasError
from edgenas.core.progress import ProgressReporter
from edgenas.data import decoding
from edgenas.data.targets import Targets
from edgenas.exporting.results import LazyExportResults
from edgenas.runner.predictors.classifier import Result
from edgenas.tasks import evaluation
from edgenas.tasks.classification.spec import ClassificationSpec
from tests.support.datasets import load_class_dataset
from tests.support.memory import create_fake_guard

SPEC = ClassificationSpec(class_count=3)


class ColorPredictor:
    """Predicts the name in `channel_names` of each image's brightest channel."""

    input_size = 4, 4

    def __init__(self, channel_names=("red", "green", "blue")):
        self.channel_names, self.image_count = channel_names, 0

    def predict_batch(self, pixels, transforms):
        assert len(pixels) == len(transforms)
        self.image_count += len(pixels)
        channels = pixels.mean(axis=(1, 2)).argmax(axis=1)
        return [Result(self.channel_names[channel], 1.0) for channel in channels]


@pytest.fixture(scope="module")
def dataset(color_dataset):
    return load_class_dataset(color_dataset)


def create_results(dataset, int8_predictor, allow_accuracy_drop=False):
    job = SimpleNamespace(
        spec=SPEC,
        dataset=dataset,
        latency=SimpleNamespace(precision="int8"),
        allow_accuracy_drop=allow_accuracy_drop,
    )
    predictors = {"fp32": ColorPredictor(), "int8": int8_predictor}
    return LazyExportResults(job, predictors, {}, create_fake_guard(), ProgressReporter())


def test_evaluate_runs_each_predictor_once_per_split(dataset):
    predictor = ColorPredictor()
    results = create_results(dataset, predictor)
    results.evaluate("test", "int8")
    evaluators = results.evaluate("test", "fp32", "int8")
    assert [evaluator.compute_accuracy() for evaluator in evaluators.values()] == [1, 1]
    assert predictor.image_count == results.image_counts["test"] == len(dataset.test.paths)


def test_evaluate_skips_unreadable_images_in_any_chunk(dataset, tmp_path, monkeypatch):
    monkeypatch.setattr(decoding, "_MAX_CHUNK_PIXELS", 3 * 16)  # three images per chunk
    monkeypatch.setattr(evaluation, "SAMPLE_IMAGE_COUNT", 10)
    root, paths = shutil.copytree(dataset.root, tmp_path / "data"), dataset.test.paths
    deleted_indices = [0, 3, 4, 5, 13, len(paths) - 1]  # including a whole chunk
    for index in deleted_indices:
        (root / paths[index]).unlink()
    results = create_results(dataset.model_copy(update={"root": str(root)}), ColorPredictor())
    evaluator = results.evaluate("test", "int8")["int8"]
    assert evaluator.labels.tolist() == np.delete(dataset.test.labels, deleted_indices).tolist()
    assert evaluator.compute_accuracy() == 1
    assert results.image_counts["test"] == len(paths) - len(deleted_indices)
    sample_channels = results.samples["test"].mean(axis=(1, 2)).argmax(axis=1)
    assert len(sample_channels) <= 10 and set(sample_channels) == {0, 1, 2}


def test_evaluate_raises_if_no_image_is_readable(dataset, tmp_path):
    results = create_results(dataset.model_copy(update={"root": str(tmp_path)}), ColorPredictor())
    with pytest.raises(EdgenasError, match="No held-out image"):
        results.evaluate("test", "int8")


def test_require_no_regression_raises_unless_the_drop_is_allowed(dataset):
    predictor = ColorPredictor(("green", "red", "blue"))
    create_results(dataset, predictor, allow_accuracy_drop=True).require_no_regression()
    assert predictor.image_count == 0
    message = (
        r"int8 reduces the validation accuracy from 100\.0% to 3\d\.\d%.*--allow-accuracy-drop"
    )
    with pytest.raises(EdgenasError, match=message):
        create_results(dataset, predictor).require_no_regression()


def test_require_no_regression_adds_training_images_to_a_small_validation_split(dataset):
    results = create_results(dataset, ColorPredictor())
    results.require_no_regression()
    assert results.image_counts["val"] < 100 and 50 < results.image_counts["train"] <= 100


@pytest.mark.slow
@given(st.integers(0, 40), st.integers(0, 40), st.integers(1, 2000))
def test_regression_must_exceed_one_point_and_be_significant(
    lost_count, gained_count, unchanged_count
):
    counts = [lost_count, gained_count, unchanged_count]
    targets = Targets(np.ones(sum(counts), np.int64), ())
    baseline, exported = (SPEC.create_evaluator([], targets) for _ in range(2))
    baseline.add_labels(np.arange(len(targets)), np.repeat([1, 0, 1], counts))
    exported.add_labels(np.arange(len(targets)), np.repeat([0, 1, 1], counts))
    expected = baseline.compute_accuracy() - exported.compute_accuracy() > 0.01 + 1e-12 and (
        binomtest(lost_count, lost_count + gained_count, alternative="greater").pvalue < 0.05
    )
    assert (exported.find_regression(baseline) is not None) == expected
