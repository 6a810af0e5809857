"""A localizer's content in the reports."""

from edgenas.core.sections import Section
from edgenas.tasks.reporter import TaskReporter, describe_test_images


class LocalizationReporter(TaskReporter):
    metric_note = "IoU is the intersection over union of the predicted box and the true one."

    def build_model_sections(self, candidate, details, start):
        if "median_iou" not in details:
            return []
        return [Section("Boxes", [("Median IoU", f"{details['median_iou']:.3f}")])]

    def format_precision_metrics(self, report):
        return {name: {"Test": f"{iou:.3f}"} for name, iou in report["test_iou"].items()}

    def list_export_rows(self, report):
        iou = report["test_iou"][report["precision"]]
        return [("Test mean IoU", f"{iou:.3f} on {describe_test_images(report)}")]
