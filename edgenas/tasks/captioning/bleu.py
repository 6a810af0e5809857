"""Unsmoothed corpus BLEU from sacreBLEU, for text whose tokens are separated by spaces."""

from collections.abc import Sequence

import numpy as np
from sacrebleu.metrics.bleu import BLEU

MAX_ORDER = 4
_STATISTIC_COUNT = 2 + 2 * MAX_ORDER
_BOOTSTRAP_SAMPLES = 500


def compute_corpus_bleu(
    captions: Sequence[str], references: Sequence[Sequence[str]]
) -> list[float]:
    """Return BLEU-1 to BLEU-4, from 0 to 100. `references` has a sequence for each caption."""
    return compute_bleu_scores(compute_bleu_statistics(captions, references))


def compute_bleu_statistics(
    captions: Sequence[str], references: Sequence[Sequence[str]]
) -> np.ndarray:
    """Return a row of sufficient statistics for each caption. A corpus's are the rows' sum.

    The columns are the caption's length, the closest reference's length, the matched n-gram
    count of each order, and the total n-gram count of each order.
    """
    # `effective_order` does not affect the counts. Without it, each call logs a warning.
    metric = BLEU(tokenize="none", smooth_method="none", force=True, effective_order=True)
    scores = (metric.sentence_score(*pair) for pair in zip(captions, references, strict=True))
    rows = [[score.sys_len, score.ref_len, *score.counts, *score.totals] for score in scores]
    return np.array(rows, np.int64).reshape(-1, _STATISTIC_COUNT)


def compute_bleu_scores(statistics: np.ndarray) -> list[float]:
    """Return BLEU-1 to BLEU-4 for the rows of `compute_bleu_statistics`."""
    sums = statistics.sum(axis=0)
    return [_compute_bleu(sums, order) for order in range(1, MAX_ORDER + 1)]


def estimate_bleu_standard_error(statistics: np.ndarray) -> float:
    """Return BLEU-4's standard error by a bootstrap over the rows, with a fixed seed."""
    rng, row_count = np.random.default_rng(0), len(statistics)
    float_statistics = statistics.astype(float)  # exact, and the product then uses BLAS
    scores = []
    for _ in range(_BOOTSTRAP_SAMPLES):
        multiplicities = np.bincount(rng.integers(row_count, size=row_count), minlength=row_count)
        scores.append(_compute_bleu(multiplicities @ float_statistics, MAX_ORDER))
    return float(np.std(scores, ddof=1))


def _compute_bleu(sums: np.ndarray, order: int) -> float:
    caption_length, reference_length, *counts = map(int, sums)
    matched, totals = counts[:order], counts[MAX_ORDER : MAX_ORDER + order]
    return BLEU.compute_bleu(
        matched, totals, caption_length, reference_length, max_ngram_order=order
    ).score
