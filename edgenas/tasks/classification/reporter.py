"""A classifier's content in the reports: test accuracy, recall and the confusion matrix."""

from collections import Counter
from collections.abc import Sequence

from edgenas.core.formatting import format_count
from edgenas.core.records import Candidate, JsonObject
from edgenas.core.sections import Matrix, Row, Section, Tile
from edgenas.runs.events import StartEvent
from edgenas.tasks.classification.spec import ClassificationSpec
from edgenas.tasks.reporter import TaskReporter, describe_test_images, describe_training

_MAX_LISTED_CLASSES = 20


class ClassificationReporter(TaskReporter[ClassificationSpec]):
    """Reports accuracy with its confidence interval, and the errors by class."""

    metric_note = "Accuracy is the mean over the classes."
    loss_note = "The training loss is computed on augmented images."
    precision_note = (
        "These accuracies weight all images equally, whereas the search's are means over the "
        "classes."
    )

    def build_metric_tiles(
        self, candidate: Candidate, details: JsonObject, report: JsonObject | None
    ) -> list[Tile]:
        if report is None:
            return super().build_metric_tiles(candidate, details, report)
        note = (
            f"95% interval {_format_interval(report)}, on "
            f"{format_count(report['test_images'], 'image')}, {describe_training(candidate)}"
        )
        name = f"Test accuracy in {report['precision']}"
        return [Tile(name, f"{report['test_accuracy']:.1%}", note)]

    def build_error_sections(
        self, details: JsonObject, report: JsonObject | None, start: StartEvent
    ) -> list[Section | Matrix]:
        if report is not None:
            images = f"test images, as exported in {report['precision']}"
            return [build_confusion_matrix(report["test_confusion"], start.classes, images)]
        if confusion := details.get("confusion"):
            return [build_confusion_matrix(confusion, start.classes, "validation images")]
        return []

    def format_precision_metrics(self, report: JsonObject) -> dict[str, dict[str, str]]:
        return {
            precision: {
                "Validation": f"{accuracy['validation']:.2%}",
                "Test": f"{accuracy['test']:.2%}",
            }
            for precision, accuracy in report["accuracy_by_precision"].items()
        }

    def list_export_rows(self, report: JsonObject) -> list[Row]:
        rows = [
            ("Test accuracy", f"{report['test_accuracy']:.2%} on {describe_test_images(report)}"),
            ("95% interval", _format_interval(report)),
        ]
        metrics = self.format_precision_metrics(report)
        if len(metrics) > 1:
            rows += [
                (f"Accuracy in {name}", f"{cells['Validation']} validation, {cells['Test']} test")
                for name, cells in metrics.items()
            ]
        return [*rows, ("Classes", _format_classes(report["classes"]))]

    def build_export_sections(self, report: JsonObject) -> list[Section | Matrix]:
        recalls = sorted(report["test_recall_by_class"].items(), key=lambda item: item[1])
        rows = [(name, f"{recall:.1%}") for name, recall in recalls[:_MAX_LISTED_CLASSES]]
        note = ""
        if len(rows) < len(recalls):
            note = f"These {len(rows)} classes have the lowest recall; report.json lists all."
        return [Section("Recall by class", rows, ("Class", "Test recall"), note)]

    def list_export_warnings(self, report: JsonObject) -> list[str]:
        missed = [name for name, recall in report["test_recall_by_class"].items() if not recall]
        if not missed:
            return []
        return [
            f"The test recall is 0 for {len(missed)} class(es), such as {missed[0]!r}. Train the "
            "model longer, or add images of those classes."
        ]


def build_confusion_matrix(
    confusion: Sequence[Sequence[int]], classes: Sequence[str], image_description: str
) -> Matrix:
    """Return the matrix of the classes with the most errors, from (label, prediction, count)."""
    error_counts = Counter[int]()
    for label, prediction, count in confusion:
        if label != prediction:
            error_counts[label] += count
            error_counts[prediction] += count
    ranked_labels = sorted(range(len(classes)), key=lambda label: -error_counts[label])
    listed_labels = sorted(ranked_labels[:_MAX_LISTED_CLASSES])
    index_by_label = {label: index for index, label in enumerate(listed_labels)}

    note = f"Counts of {sum(count for *_, count in confusion):,} {image_description}."
    column_count = len(listed_labels)
    if len(listed_labels) < len(classes):
        note += f" These are the {len(listed_labels)} most confused of {len(classes):,} classes."
        column_count += 1
    counts = [[0] * column_count for _ in listed_labels]
    for label, prediction, count in confusion:
        if label in index_by_label:
            counts[index_by_label[label]][index_by_label.get(prediction, -1)] += count
    return Matrix(
        title="Confusion matrix",
        labels=[classes[label] for label in listed_labels],
        counts=counts,
        row_axis="True class",
        column_axis="Prediction",
        diagonal_name="Recall",
        note=note,
    )


def _format_interval(report: JsonObject) -> str:
    return "{:.1%} to {:.1%}".format(*report["test_accuracy_interval"])


def _format_classes(classes: Sequence[str]) -> str:
    text = f"{len(classes):,}: {', '.join(classes[:_MAX_LISTED_CLASSES])}"
    return f"{text}, ..." if len(classes) > _MAX_LISTED_CLASSES else text
