"""A captioner's BLEU, with its standard error and a regression test."""

import math
from collections.abc import Sequence

import numpy as np

from edgenas.core.evaluation import Evaluator
from edgenas.core.records import JsonObject, Score
from edgenas.data.targets import Targets
from edgenas.runner.predictors.captioner import Caption
from edgenas.tasks.captioning.bleu import (
    compute_bleu_scores,
    compute_bleu_statistics,
    estimate_bleu_standard_error,
)

_MAX_BLEU = 100
_MAX_EXAMPLES = 8
_MAX_BLEU_DROP = 1.0
_MIN_IDENTICAL_FRACTION = 0.9


class CaptioningEvaluator(Evaluator):
    """Scores generated captions by corpus BLEU.

    `indices`, `captions` and `references` have one item for each evaluated image, in the order
    of the updates. A caption is its tokens, joined by spaces.
    """

    def __init__(self, targets: Targets) -> None:
        self._annotations = targets.annotations
        self.indices: list[int] = []
        self.captions: list[str] = []
        self.references: list[list[str]] = []
        self._statistics: list[np.ndarray] = []

    def update(self, indices: np.ndarray, predictions: Sequence[Caption]) -> None:
        self.add_captions(indices, [" ".join(caption.words) for caption in predictions])

    def add_captions(self, indices: np.ndarray, captions: Sequence[str]) -> None:
        """Add the generated `captions` for the targets at `indices`."""
        references = [self._annotations[index] for index in indices]
        self._statistics.append(compute_bleu_statistics(captions, references))
        self.indices += map(int, indices)
        self.captions += captions
        self.references += references

    def compute_bleu(self) -> list[float]:
        """Return BLEU-1 to BLEU-4, from 0 to 100."""
        return compute_bleu_scores(np.concatenate(self._statistics))

    def compute_error(self) -> float:
        # Rounding puts a perfect BLEU slightly above 100.
        return max(1 - self.compute_bleu()[-1] / _MAX_BLEU, 0.0)

    def compute_score(self, loss: float, epochs: float) -> Score:
        error, image_count = self.compute_error(), len(self.captions)
        bootstrap_error = estimate_bleu_standard_error(np.concatenate(self._statistics)) / _MAX_BLEU
        return Score(
            error=error,
            # Every resample of a BLEU of 0 or 100 is the same, which does not make it certain.
            standard_error=max(bootstrap_error, 1 / (image_count + 2)),
            ranking_key=error,
            loss=loss,
            images=image_count,
            epochs=epochs,
        )

    def get_details(self) -> JsonObject:
        image_count = len(self.captions)
        examples = [
            [self.captions[index], self.references[index][0]]
            for index in range(0, image_count, math.ceil(image_count / _MAX_EXAMPLES))
        ]
        return {"bleu": self.compute_bleu(), "examples": examples}

    def count_identical_captions(self, other: "CaptioningEvaluator") -> int:
        return sum(a == b for a, b in zip(self.captions, other.captions, strict=True))

    def find_regression(self, baseline: "CaptioningEvaluator") -> str | None:
        """Report a drop of over one BLEU-4 point, unless almost all captions are identical."""
        before, after = baseline.compute_bleu()[-1], self.compute_bleu()[-1]
        image_count, identical_count = len(self.captions), self.count_identical_captions(baseline)
        # On few images, one near-tie that resolves differently can move BLEU by a point.
        min_identical_count = math.ceil(_MIN_IDENTICAL_FRACTION * image_count) - 1
        if before - after <= _MAX_BLEU_DROP or identical_count >= min_identical_count:
            return None
        return (
            f"BLEU-4 from {before:.1f} to {after:.1f} on {image_count:,} images (drop "
            f"{before - after:.1f} points, limit {_MAX_BLEU_DROP:.1f}; {identical_count:,} "
            f"captions are unchanged, threshold {min_identical_count:,})"
        )
