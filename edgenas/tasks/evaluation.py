"""Evaluating predictors on a split. Export checks and the evaluation commands share this."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from edgenas.core.errors import EdgenasError
from edgenas.core.evaluation import Evaluator
from edgenas.core.progress import ProgressReporter
from edgenas.core.records import ImageSize
from edgenas.data.decoding import decode_all, format_unreadable
from edgenas.data.splits import Dataset, Split
from edgenas.device.guard import MemoryGuard
from edgenas.runner.images import ImageTransform
from edgenas.tasks.spec import TaskSpec

PredictBatch = Callable[[np.ndarray, Sequence[ImageTransform]], Sequence[Any]]
"""The signature of `Predictor.predict_batch`."""

SAMPLE_IMAGE_COUNT = 200


class SplitEvaluation(NamedTuple):
    evaluators: dict[str, Evaluator]
    """By the model's name."""
    image_count: int
    """The number of readable images."""
    sample: np.ndarray
    """Up to SAMPLE_IMAGE_COUNT of the preprocessed images, evenly spaced."""


def evaluate_split(
    models: Mapping[str, PredictBatch],
    spec: TaskSpec,
    dataset: Dataset,
    split: Split,
    input_size: ImageSize,
    guard: MemoryGuard,
    progress: ProgressReporter,
) -> SplitEvaluation:
    """Decode each image of `split` once, and evaluate every model on it.

    Unreadable images are excluded with a warning. Raises EdgenasError if none is readable.
    """
    targets = dataset.get_targets(split)
    evaluators = {name: spec.create_evaluator(dataset.classes, targets) for name in models}
    sample_stride = math.ceil(len(split.paths) / SAMPLE_IMAGE_COUNT)
    sample, unreadable, image_count = [], dict[str, str](), 0
    chunks = decode_all(dataset.root, split.paths, [input_size], guard, None, spec.resize_mode)
    for chunk in chunks:
        (pixels,) = chunk.pixels
        start = image_count + len(unreadable)
        chunk_indices = range(start, start + len(pixels) + len(chunk.unreadable))
        indices = np.array([i for i in chunk_indices if split.paths[i] not in chunk.unreadable])
        if len(pixels):
            transforms = chunk.get_transforms()
            for name, predict_batch in models.items():
                evaluators[name].update(indices, predict_batch(pixels, transforms))
        sample.append(pixels[-image_count % sample_stride :: sample_stride].copy())
        image_count += len(pixels)
        unreadable |= chunk.unreadable
        progress.set_progress(image_count / len(split.paths))
    if not image_count:
        raise EdgenasError(
            f"No held-out image in {dataset.root} can be read: {format_unreadable(unreadable)}"
        )
    if unreadable:
        progress.show_warning(f"Excluded as unreadable: {format_unreadable(unreadable)}")
    return SplitEvaluation(evaluators, image_count, np.concatenate(sample))
