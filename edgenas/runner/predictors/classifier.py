"""Image classification with a bundle."""

from __future__ import annotations

import os
from itertools import islice
from typing import Any, Iterable, NamedTuple, Sequence

import numpy as np
from PIL import Image

from ..bundle import BundleReader, BundleSource
from ..errors import EdgenasError
from ..images import ImageSource, ImageTransform, to_model_input
from .base import Predictor

# Small images are preprocessed and then run in groups, so that the two phases do not evict each
# other's code from the CPU's caches.
_PIXELS_PER_GROUP = 2**16


class Result(NamedTuple):
    """The predicted class of one image."""

    label: str
    score: float
    """The softmax probability."""

    def to_dict(self) -> dict[str, Any]:
        return {"label": self.label, "score": self.score}


class Classifier(Predictor):
    """The classifier in a bundle, with its training's preprocessing. Threads may share one.

    A bundle with an engine runs in TensorRT, and one without in ONNX Runtime on the CPU, unless
    `runtime` says otherwise. `latency_budget_ms` replaces the budget that an engine must meet.
    """

    graph_names = ("model",)

    def __init__(
        self,
        bundle: BundleSource,
        runtime: str | None = None,
        latency_budget_ms: float | None = None,
    ) -> None:
        self._bundle = reader = BundleReader(bundle, "classification", runtime, latency_budget_ms)
        self.runtime = reader.runtime
        self.input_size, self.resize_mode = reader.input_size, reader.resize_mode
        with reader.wrap_errors():
            self.labels = reader.read_lines("labels.txt")
            self.max_batch: int = reader.manifest["max_batch"]
            batch_pixels = self.max_batch * self.input_size[0] * self.input_size[1]
            self.group_size = self.max_batch * max(1, _PIXELS_PER_GROUP // batch_pixels)
            self._output_name: str = reader.manifest["output"]
            reader.load_graphs(self.graph_names, self.compute_check_outputs)
            blank_image = np.zeros((1, *self.input_size, 3), np.uint8)
            class_count = self.compute_check_outputs(blank_image).shape[1]
            if len(self.labels) != class_count:
                raise ValueError(
                    f"labels.txt names {len(self.labels)} classes, but the model has "
                    f"{class_count}. The file needs one name per line, in the model's order."
                )

    def classify(self, image: ImageSource, bgr: bool = False) -> Result:
        """Classify a file, a PIL image or a uint8 HxWx3 frame of any size.

        Pass `bgr=True` for a frame from OpenCV.
        """
        pixels, transform = self.preprocess(image, bgr)
        return self.predict_batch(pixels[None], (transform,))[0]

    def classify_batch(self, images: Iterable[ImageSource], bgr: bool = False) -> list[Result]:
        """Classify any number of images, `max_batch` per call of the model."""
        if isinstance(images, (str, os.PathLike, Image.Image)) or getattr(images, "ndim", 4) != 4:
            raise EdgenasError("classify_batch takes a list of images. For one, use classify.")
        preprocessed = (self.preprocess(image, bgr) for image in images)
        results: list[Result] = []
        while group := list(islice(preprocessed, self.group_size)):
            pixels, transforms = zip(*group)
            results += self.predict_batch(np.stack(pixels), transforms)
        return results

    def predict_batch(
        self, pixels: np.ndarray, transforms: Sequence[ImageTransform]
    ) -> list[Result]:
        if not len(pixels):
            return []
        outputs = self.compute_check_outputs(pixels)
        scores = outputs.max(axis=1)
        if self._output_name == "logits":
            scores = 1 / np.exp(outputs - scores[:, None]).sum(axis=1)
        indices = outputs.argmax(axis=1).tolist()
        return [Result(self.labels[index], score) for index, score in zip(indices, scores.tolist())]

    def compute_check_outputs(self, pixels: np.ndarray) -> np.ndarray:
        """Return the model's logits or probabilities for preprocessed images."""
        run_model = self._bundle.graphs["model"]
        starts = range(0, len(pixels), self.max_batch)
        batches = (to_model_input(pixels[start : start + self.max_batch]) for start in starts)
        return np.concatenate([run_model({"input": batch})[self._output_name] for batch in batches])
