from collections import Counter

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import confusion_matrix

from edgenas.tasks.classification.reporter import ClassificationReporter, build_confusion_matrix
from edgenas.tasks.classification.spec import ClassificationSpec


@given(st.integers(2, 60), st.integers(0, 99))
def test_build_confusion_matrix_matches_sklearn_for_listed_classes(class_count, seed):
    labels, predictions = np.random.default_rng(seed).integers(class_count, size=(2, 200))
    pair_counts = Counter(zip(labels.tolist(), predictions.tolist(), strict=True))
    confusion = [(*pair, count) for pair, count in pair_counts.items()]
    matrix = build_confusion_matrix(confusion, list(map(str, range(class_count))), "images")

    listed, counts = list(map(int, matrix.labels)), np.array(matrix.counts)
    expected = confusion_matrix(labels, predictions, labels=range(class_count))[listed]
    assert len(listed) == min(class_count, 20)
    assert matrix.has_other_column == (class_count > 20)
    np.testing.assert_array_equal(counts[:, : len(listed)], expected[:, listed])
    np.testing.assert_array_equal(counts.sum(axis=1), expected.sum(axis=1))


def test_list_export_warnings_names_a_class_with_zero_recall():
    reporter = ClassificationReporter(ClassificationSpec(class_count=2))
    assert reporter.list_export_warnings({"test_recall_by_class": {"cat": 1, "dog": 0.1}}) == []
    (warning,) = reporter.list_export_warnings({"test_recall_by_class": {"cat": 1, "dog": 0}})
    assert "1 class(es), such as 'dog'" in warning
