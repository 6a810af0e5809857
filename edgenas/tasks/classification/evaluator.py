"""A classifier's accuracy, and significance tests on it."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np
from scipy.special import bdtr

from edgenas.core.evaluation import Evaluator
from edgenas.core.records import JsonObject, Score
from edgenas.data.pixels import compute_class_weights
from edgenas.data.targets import Targets
from edgenas.runner.predictors.classifier import Result

Confusion = list[tuple[int, int, int]]
"""The nonzero cells of a confusion matrix, as true class, predicted class and image count."""

_NO_PREDICTION = -1
_SIGNIFICANCE_LEVEL = 0.05
_MAX_ACCURACY_DROP = 0.01
# Mirroring loses a few correct predictions to lighting and framing. A changed label loses most.
_MAX_LOST_FRACTION = 0.2


def count_confusion(labels: Iterable[int], predicted_labels: Iterable[int]) -> Confusion:
    """Return the nonzero cells of the confusion matrix, in ascending order."""
    counts = Counter(zip(map(int, labels), map(int, predicted_labels), strict=True))
    return sorted((label, predicted, count) for (label, predicted), count in counts.items())


class ClassificationEvaluator(Evaluator):
    """Scores predicted classes.

    The error, which the search minimizes, weights each class equally. The accuracy, which an
    export reports, weights each image equally.
    """

    def __init__(self, targets: Targets, classes: Sequence[str] = ()) -> None:
        """Only `update` and `compute_recall_by_class` need the names in `classes`."""
        self.classes = classes
        self._class_indices = {name: index for index, name in enumerate(classes)}
        self._labels = targets.labels
        self._predicted_labels = np.full(len(targets), _NO_PREDICTION)

    @property
    def labels(self) -> np.ndarray:
        """The true class index of each evaluated image."""
        return self._labels[self._predicted_labels != _NO_PREDICTION]

    @property
    def predicted_labels(self) -> np.ndarray:
        return self._predicted_labels[self._predicted_labels != _NO_PREDICTION]

    @property
    def is_correct(self) -> np.ndarray:
        return self.predicted_labels == self.labels

    def update(self, indices: np.ndarray, predictions: Sequence[Result]) -> None:
        self.add_labels(indices, [self._class_indices[result.label] for result in predictions])

    def add_labels(self, indices: np.ndarray, predicted_labels: Sequence[int] | np.ndarray) -> None:
        """Add the predicted class indices for the targets at `indices`."""
        self._predicted_labels[indices] = predicted_labels

    def compute_error(self) -> float:
        labels = self.labels
        image_counts, error_counts = np.bincount(labels), np.bincount(labels, ~self.is_correct)
        return float(np.mean(error_counts[image_counts > 0] / image_counts[image_counts > 0]))

    def compute_score(self, loss: float, epochs: float) -> Score:
        labels, error = self.labels, self.compute_error()
        effective_count = len(labels) / np.mean(compute_class_weights(labels) ** 2)
        # One pseudo-count for each outcome, so that a perfect score has a nonzero variance.
        smoothed_error = (error * effective_count + 1) / (effective_count + 2)
        return Score(
            error=error,
            standard_error=math.sqrt(smoothed_error * (1 - smoothed_error) / effective_count),
            ranking_key=loss,
            loss=loss,
            images=len(labels),
            effective_images=effective_count,
            epochs=epochs,
        )

    def get_details(self) -> JsonObject:
        return {"confusion": self.compute_confusion()}

    def compute_confusion(self) -> Confusion:
        return count_confusion(self.labels, self.predicted_labels)

    def compute_accuracy(self) -> float:
        return float(self.is_correct.mean())

    def compute_accuracy_interval(self) -> list[float]:
        """Return the accuracy's 95% Clopper-Pearson interval."""
        from scipy.stats import binomtest  # a slow import, which a search does not need

        is_correct = self.is_correct
        interval = binomtest(int(is_correct.sum()), len(is_correct)).proportion_ci()
        return [float(interval.low), float(interval.high)]

    def compute_recall_by_class(self) -> dict[str, float]:
        """Return the recall of each class that has images, by class name."""
        labels = self.labels
        correct_counts, image_counts = np.bincount(labels, self.is_correct), np.bincount(labels)
        return {
            self.classes[label]: float(correct_counts[label] / image_counts[label])
            for label in np.flatnonzero(image_counts).tolist()
        }

    def find_regression(self, baseline: "ClassificationEvaluator") -> str | None:
        """Report a drop of over one point that McNemar's exact one-sided test finds significant."""
        is_lost, is_gained = self._compare(baseline)
        lost_count, gained_count = int(is_lost.sum()), int(is_gained.sum())
        image_count = len(is_lost)
        if lost_count - gained_count <= _MAX_ACCURACY_DROP * image_count:
            return None
        p_value = float(bdtr(gained_count, lost_count + gained_count, 0.5))
        if p_value >= _SIGNIFICANCE_LEVEL:
            return None
        before, after = baseline.compute_accuracy(), self.compute_accuracy()
        return (
            f"accuracy from {before:.1%} to {after:.1%} on {image_count:,} images (drop "
            f"{100 * (before - after):.1f} points, limit {100 * _MAX_ACCURACY_DROP:.1f}; "
            f"McNemar p={p_value:.2g}, threshold {_SIGNIFICANCE_LEVEL})"
        )

    def is_label_preserving(self, baseline: "ClassificationEvaluator") -> bool:
        """Return whether these predictions, on transformed images, are about as good as `baseline`.

        With mirroring they are for animals, and are not for arrows or digits. The transform is
        rejected if the drop is both large and significant by a sign test, on all images or on
        any one class, because the transform may confuse only one pair of classes.
        """
        labels = self.labels

        def count_by_class_and_total(mask: np.ndarray) -> np.ndarray:
            return np.append(np.bincount(labels, mask), mask.sum()).astype(int)

        lost_counts, gained_counts, correct_counts = map(
            count_by_class_and_total, (*self._compare(baseline), baseline.is_correct)
        )
        p_values = bdtr(gained_counts, gained_counts + lost_counts, 0.5)
        p_values[:-1] *= len(p_values) - 1  # Bonferroni correction for the per-class tests
        is_large = lost_counts - gained_counts > _MAX_LOST_FRACTION * correct_counts
        return not np.any((p_values < _SIGNIFICANCE_LEVEL) & is_large)

    def _compare(self, baseline: "ClassificationEvaluator") -> tuple[np.ndarray, np.ndarray]:
        """Return masks of the images that only `baseline`, and only this model, got right."""
        was_correct, is_correct = baseline.is_correct, self.is_correct
        return was_correct & ~is_correct, is_correct & ~was_correct
