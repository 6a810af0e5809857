import numpy as np
import pytest
from scipy.stats import beta, binomtest
from sklearn import metrics

from edgenas.data.targets import Targets
from edgenas.runner.predictors.classifier import Result
from edgenas.tasks.classification.evaluator import ClassificationEvaluator

CLASSES = ["a", "b", "c", "d"]


def create_evaluator(labels, predicted_labels):
    evaluator = ClassificationEvaluator(Targets(np.asarray(labels)), CLASSES)
    evaluator.add_labels(np.arange(len(labels)), predicted_labels)
    return evaluator


def create_paired_evaluators(image_count, lost_count, gained_count):
    """Return a baseline, and a model that differs from it on so many images of class 0."""
    labels, indices = np.zeros(image_count, int), np.arange(image_count)
    baseline = create_evaluator(labels, indices >= image_count - gained_count)
    return baseline, create_evaluator(labels, indices < lost_count)


def test_evaluator_matches_sklearn_and_omits_unreadable_images():
    rng = np.random.default_rng(0)
    all_labels = rng.choice([0, 1, 3], 200, p=[0.7, 0.2, 0.1])
    all_predictions = np.where(rng.random(200) < 0.6, all_labels, rng.choice([0, 1, 3], 200))
    readable = np.flatnonzero(rng.random(200) < 0.9)
    evaluator = ClassificationEvaluator(Targets(all_labels), CLASSES)
    for indices in np.array_split(readable, 3):
        evaluator.update(
            indices, [Result(CLASSES[label], 1.0) for label in all_predictions[indices]]
        )

    pair = all_labels[readable], all_predictions[readable]
    assert evaluator.compute_accuracy() == pytest.approx(metrics.accuracy_score(*pair))
    assert 1 - evaluator.compute_error() == pytest.approx(metrics.balanced_accuracy_score(*pair))
    recalls = dict(zip("abd", metrics.recall_score(*pair, average=None), strict=True))
    assert evaluator.compute_recall_by_class() == pytest.approx(recalls)
    matrix = metrics.confusion_matrix(*pair, labels=range(4))
    cells = [(row, column, matrix[row, column]) for row, column in np.argwhere(matrix)]
    assert evaluator.get_details() == {"confusion": cells}
    correct, wrong = matrix.trace(), len(readable) - matrix.trace()
    interval = [beta.ppf(0.025, correct, wrong + 1), beta.ppf(0.975, correct + 1, wrong)]
    assert evaluator.compute_accuracy_interval() == pytest.approx(interval)


def test_compute_score_weights_a_rare_class_equally():
    labels = np.repeat([0, 1, 3], [90, 8, 2])
    predictions = np.where(labels == 3, 0, labels)
    score = create_evaluator(labels, predictions).compute_score(loss=0.7, epochs=1)
    assert 1 - score.error == pytest.approx(metrics.balanced_accuracy_score(labels, predictions))
    assert score.effective_images == pytest.approx(9 / (1 / 90 + 1 / 8 + 1 / 2))
    assert (score.ranking_key, score.loss, score.images) == (0.7, 0.7, 100)


def test_compute_score_has_a_binomial_standard_error_that_is_never_zero():
    labels = np.arange(10_000) % 2
    predictions = np.where(np.arange(10_000) < 2000, 1 - labels, labels)
    score = create_evaluator(labels, predictions).compute_score(0, 1)
    assert score.standard_error == pytest.approx((0.2 * 0.8 / 10_000) ** 0.5, rel=1e-3)
    assert create_evaluator(labels, labels).compute_score(0, 1).standard_error > 0


@pytest.mark.parametrize(
    ("image_count", "lost_count", "gained_count", "is_regression"),
    [
        (1000, 0, 0, False),
        (1000, 10, 0, False),
        (1000, 11, 0, True),
        (100, 4, 0, False),
        (100, 5, 0, True),
        (1000, 60, 45, False),
        (1000, 0, 50, False),
    ],
)
def test_find_regression_requires_a_large_and_significant_drop(
    image_count, lost_count, gained_count, is_regression
):
    baseline, evaluator = create_paired_evaluators(image_count, lost_count, gained_count)
    assert (evaluator.find_regression(baseline) is not None) == is_regression


def test_find_regression_names_the_values_and_limits():
    baseline, evaluator = create_paired_evaluators(500, 19, 5)
    p_value = binomtest(5, 24, alternative="less").pvalue
    assert evaluator.find_regression(baseline) == (
        "accuracy from 99.0% to 96.2% on 500 images (drop 2.8 points, limit 1.0; "
        f"McNemar p={p_value:.2g}, threshold 0.05)"
    )


def test_is_label_preserving_detects_one_confused_class():
    labels = np.repeat([0, 1, 2], [200, 200, 20])
    baseline = create_evaluator(labels, labels)
    scattered_errors = np.where(np.arange(len(labels)) % 10, labels, 3)
    assert create_evaluator(labels, scattered_errors).is_label_preserving(baseline)
    assert not create_evaluator(labels, labels % 2).is_label_preserving(baseline)
