"""Evaluating an exported model beside its FP32 graphs and PyTorch, each at most once per split."""

from collections import defaultdict
from collections.abc import Mapping

import numpy as np

from edgenas.core.errors import EdgenasError
from edgenas.core.evaluation import Evaluator
from edgenas.core.progress import ProgressReporter
from edgenas.core.records import Precision
from edgenas.device.guard import MemoryGuard
from edgenas.exporting.job import ExportJob
from edgenas.runner.predictors.base import Predictor
from edgenas.tasks.evaluation import evaluate_split

_SPLIT_LABELS = {"train": "training", "val": "validation", "test": "test"}
# With fewer validation images, the regression test is repeated on this many training images.
_MIN_REGRESSION_IMAGES = 100


class LazyExportResults:
    """Implements tasks.spec.ExportResults."""

    def __init__(
        self,
        job: ExportJob,
        predictors: Mapping[str, Predictor],
        calls_per_image: dict[str, float],
        guard: MemoryGuard,
        progress: ProgressReporter,
    ) -> None:
        self.precision: Precision = job.latency.precision
        self._job, self._predictors, self._calls_per_image = job, predictors, calls_per_image
        self._guard, self._progress = guard, progress
        self._evaluators: dict[str, dict[str, Evaluator]] = defaultdict(dict)
        self.image_counts: dict[str, int] = {}
        """The number of readable images in each split that has been evaluated."""
        self.samples: dict[str, np.ndarray] = {}

    def evaluate(self, split: str, *models: str) -> dict[str, Evaluator]:
        evaluators, dataset = self._evaluators[split], self._job.dataset
        if missing := [name for name in models if name not in evaluators]:
            self._progress.start_stage(f"Checking the model on the {_SPLIT_LABELS[split]} images")
            images = getattr(dataset, split)
            evaluation = evaluate_split(
                {name: self._predictors[name].predict_batch for name in missing},
                self._job.spec,
                dataset,
                images.subsample(_MIN_REGRESSION_IMAGES) if split == "train" else images,
                self._predictors[self.precision].input_size,
                self._guard,
                self._progress,
            )
            evaluators |= evaluation.evaluators
            self.image_counts[split], self.samples[split] = evaluation[1:]
        return {name: evaluators[name] for name in models}

    def count_calls(self) -> dict[str, float]:
        return self._calls_per_image

    def require_no_regression(self) -> None:
        """Raise if the exported precision lowers the task's metric by more than its limit."""
        if self.precision == "fp32" or self._job.allow_accuracy_drop:
            return
        self._require_no_regression_on("val")
        if self.image_counts["val"] < _MIN_REGRESSION_IMAGES:
            self._require_no_regression_on("train")

    def _require_no_regression_on(self, split: str) -> None:
        baseline, exported = self.evaluate(split, "fp32", self.precision).values()
        if regression := exported.find_regression(baseline):
            raise EdgenasError(
                f"No bundle was written: --precision {self.precision} reduces the "
                f"{_SPLIT_LABELS[split]} {regression.rstrip('.')}. Choose a higher --precision, "
                "or pass --allow-accuracy-drop."
            )
