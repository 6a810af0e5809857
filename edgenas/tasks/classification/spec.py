"""The data, metric and options of single-label classification."""

from typing import TYPE_CHECKING, ClassVar

from pydantic import Field

from edgenas.core.evaluation import MetricSpec
from edgenas.core.records import JsonObject
from edgenas.data.listing import Listing
from edgenas.data.targets import Targets
from edgenas.tasks.classification.deepstream import CONFIG_NAME, LABELS_NAME
from edgenas.tasks.spec import ExportResults, TaskSpec

if TYPE_CHECKING:
    from edgenas.tasks.classification.evaluator import ClassificationEvaluator


class ClassificationSpec(TaskSpec):
    """Predict one of `class_count` classes for each image.

    The methods import Pillow and SciPy on first use, because a report needs neither.
    """

    name: str = "classification"
    class_count: int
    softmax: bool = Field(default=False, exclude=True)
    """Export probabilities in place of logits."""

    primary_metric: ClassVar[MetricSpec] = MetricSpec("accuracy", "accuracy")
    supports_distillation: ClassVar[bool] = True
    export_options: ClassVar[tuple[str, ...]] = ("softmax",)
    optional_bundle_files: ClassVar[tuple[str, ...]] = (CONFIG_NAME, LABELS_NAME)

    @classmethod
    def list_images(cls, source: str, options: JsonObject) -> Listing:
        from edgenas.tasks.classification.source import list_class_images

        return list_class_images(source)

    @classmethod
    def from_targets(
        cls, classes: list[str], train_targets: Targets, options: JsonObject
    ) -> "ClassificationSpec":
        return cls(class_count=len(classes))

    def create_evaluator(self, classes: list[str], targets: Targets) -> "ClassificationEvaluator":
        from edgenas.tasks.classification.evaluator import ClassificationEvaluator

        return ClassificationEvaluator(targets, classes)

    def summarize_export(self, results: ExportResults) -> JsonObject:
        models = list(dict.fromkeys(("fp32", results.precision)))
        val, test = results.evaluate("val", *models), results.evaluate("test", *models)
        exported: ClassificationEvaluator = test[results.precision]
        return {
            "classes": list(exported.classes),
            "test_accuracy": exported.compute_accuracy(),
            "test_accuracy_interval": exported.compute_accuracy_interval(),
            "test_recall_by_class": exported.compute_recall_by_class(),
            "test_confusion": [list(cell) for cell in exported.compute_confusion()],
            "accuracy_by_precision": {
                model: {
                    "validation": val[model].compute_accuracy(),
                    "test": test[model].compute_accuracy(),
                }
                for model in models
            },
        }
