import numpy as np
import pytest

from edgenas.data.targets import Targets
from edgenas.tasks.classification.spec import ClassificationSpec

SPEC = ClassificationSpec(class_count=2)


class FakeExportResults:
    """The fp32 model is always right, and the int8 model always predicts class 0."""

    def __init__(self, precision):
        self.precision, self.calls = precision, []

    def evaluate(self, split, *models):
        self.calls.append((split, *models))
        labels = np.array([0, 0, 0, 1] if split == "test" else [0, 1])
        evaluators = {model: SPEC.create_evaluator(["a", "b"], Targets(labels)) for model in models}
        for model, evaluator in evaluators.items():
            evaluator.add_labels(np.arange(len(labels)), labels if model == "fp32" else 0 * labels)
        return evaluators


def test_spec_does_not_store_export_options():
    spec = SPEC.configure_export("fp32", 1, softmax=True)
    assert spec.softmax and spec.model_dump() == {"name": "classification", "class_count": 2}


def test_summarize_export_reports_the_exported_precision():
    report = SPEC.summarize_export(FakeExportResults("int8"))
    assert report == {
        "classes": ["a", "b"],
        "test_accuracy": 0.75,
        "test_accuracy_interval": pytest.approx([0.1941, 0.9937], abs=1e-4),
        "test_recall_by_class": {"a": 1, "b": 0},
        "test_confusion": [[0, 0, 3], [1, 0, 1]],
        "accuracy_by_precision": {
            "fp32": {"validation": 1, "test": 1},
            "int8": {"validation": 0.5, "test": 0.75},
        },
    }


@pytest.mark.parametrize(("precision", "models"), [("fp32", ["fp32"]), ("int8", ["fp32", "int8"])])
def test_summarize_export_reads_each_split_once(precision, models):
    results = FakeExportResults(precision)
    SPEC.summarize_export(results)
    assert results.calls == [("val", *models), ("test", *models)]
