"""Localization with a bundle."""

from typing import NamedTuple

import numpy as np

from edgenas.runner.bundle import BundleReader
from edgenas.runner.images import to_model_input
from edgenas.runner.predictors.base import Predictor

OUTPUT_NAMES = "heatmap", "offsets"


class Location(NamedTuple):
    box: list[float]
    """x1, y1, x2, y2 in the pixels of the upright original image."""

    def to_dict(self):
        return {"box": self.box}


class Localizer(Predictor):
    graph_names = ("model",)

    def __init__(self, bundle, runtime=None, latency_budget_ms=None):
        self._bundle = reader = BundleReader(bundle, "localization", runtime, latency_budget_ms)
        self.runtime = reader.runtime
        self.input_size, self.resize_mode = reader.input_size, reader.resize_mode
        with reader.wrap_errors():
            self.group_size, self._stride = reader.manifest["max_batch"], reader.manifest["stride"]
            reader.load_graphs(self.graph_names, self.compute_check_outputs)

    def predict_batch(self, pixels, transforms):
        return create_locations(self.compute_check_outputs(pixels), self._stride, transforms)

    def compute_check_outputs(self, pixels):
        """Return each image's box, in cells."""
        boxes = []
        for start in range(0, len(pixels), self.group_size):
            batch = to_model_input(pixels[start : start + self.group_size])
            outputs = self._bundle.graphs["model"]({"input": batch})
            boxes.append(decode_boxes(*(outputs[name] for name in OUTPUT_NAMES)))
        return np.concatenate(boxes)


def decode_boxes(heatmap, offsets):
    """Return N x 4 boxes in cells: the mean of the cells' boxes under the heatmap's softmax.

    `heatmap` is N x 1 x H x W. `offsets` is N x 4 x H x W, from a cell's center to each edge.
    """
    weights = np.exp(heatmap - heatmap.max(axis=(2, 3), keepdims=True))
    rows, columns = np.indices(heatmap.shape[2:]) + 0.5
    boxes = np.stack([columns, rows, columns, rows]) + offsets
    return (weights * boxes).sum(axis=(2, 3)) / weights.sum(axis=(2, 3))


def create_locations(boxes, stride, transforms):
    """Map `boxes` from cells to original pixels."""
    return [
        Location(transform.map_boxes_to_original(box * stride).tolist())
        for box, transform in zip(boxes, transforms, strict=True)
    ]
