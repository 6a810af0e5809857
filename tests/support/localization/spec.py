"""The data and metric of localization."""

import json
import math
from pathlib import Path
from typing import ClassVar

import numpy as np

from edgenas.core.evaluation import Evaluator, MetricSpec
from edgenas.core.records import Score
from edgenas.data.listing import Listing
from edgenas.spaces.requirements import BackboneRequirements
from edgenas.tasks.spec import TaskSpec

ANNOTATIONS_NAME = "boxes.json"
STRIDES = 4, 8
_MAX_IOU_DROP = 0.02


class LocalizationSpec(TaskSpec):
    """Predict one box for each image. An annotation is x1, y1, x2, y2."""

    name: str = "localization"

    primary_metric: ClassVar = MetricSpec("iou", "mean IoU", number_format=".3f")
    resize_mode: ClassVar = "letterbox"
    backbone_requirements: ClassVar = BackboneRequirements(STRIDES, aligned=True)
    annotations_key: ClassVar = "boxes"

    @classmethod
    def list_images(cls, source, options):
        boxes = json.loads((Path(source) / ANNOTATIONS_NAME).read_text())
        return Listing(source, {"train": {"rectangle": list(boxes)}}, annotations=boxes)

    @classmethod
    def from_targets(cls, classes, train_targets, options):
        return cls()

    def create_evaluator(self, classes, targets):
        return LocalizationEvaluator(targets)

    def summarize_export(self, results):
        test = results.evaluate("test", "fp32", results.precision)
        return {"test_iou": {name: 1 - test[name].compute_error() for name in test}}


class LocalizationEvaluator(Evaluator):
    """Scores boxes in original pixels by their mean intersection over union."""

    def __init__(self, targets):
        self._boxes, self._ious = np.array(targets.annotations), np.full(len(targets), np.nan)

    @property
    def ious(self):
        """The IoU of each evaluated image."""
        return self._ious[~np.isnan(self._ious)]

    def update(self, indices, predictions):
        boxes = np.array([prediction.box for prediction in predictions])
        self._ious[indices] = np.nan_to_num(compute_ious(boxes, self._boxes[indices]))

    def compute_error(self):
        return float(1 - self.ious.mean())

    def compute_score(self, loss, epochs):
        return Score(
            error=self.compute_error(),
            standard_error=_compute_standard_error(self.ious),
            ranking_key=float(np.mean((1 - self.ious) ** 2)),
            loss=loss,
            images=len(self.ious),
            epochs=epochs,
        )

    def get_details(self):
        return {"median_iou": float(np.median(self.ious))}

    def find_regression(self, baseline):
        drops = baseline.ious - self.ious
        if drops.mean() <= max(_MAX_IOU_DROP, 2 * _compute_standard_error(drops)):
            return None
        return f"mean IoU by {drops.mean():.3f} (limit {_MAX_IOU_DROP})"


def compute_ious(boxes, other_boxes):
    """Return the intersection over union of each pair of rows of two N x 4 arrays."""
    top_left = np.maximum(boxes[:, :2], other_boxes[:, :2])
    bottom_right = np.minimum(boxes[:, 2:], other_boxes[:, 2:])
    intersections = _compute_areas(np.hstack([top_left, bottom_right]))
    return intersections / (_compute_areas(boxes) + _compute_areas(other_boxes) - intersections)


def _compute_areas(boxes):
    return (boxes[:, 2:] - boxes[:, :2]).clip(0).prod(axis=1)


def _compute_standard_error(values):
    # One pseudo-observation with the largest variance, so that equal values give a positive result.
    return math.sqrt((values.var() + 0.25 / len(values)) / len(values))
