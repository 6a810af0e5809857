import math
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sacrebleu.metrics.bleu import BLEU

from edgenas.tasks.captioning.bleu import (
    compute_bleu_statistics,
    compute_corpus_bleu,
    estimate_bleu_standard_error,
)

SENTENCES = st.lists(st.sampled_from("ab"), min_size=1, max_size=8).map(" ".join)


def count_ngrams(text, order):
    words = text.split()
    return Counter(tuple(words[start : start + order]) for start in range(len(words) - order + 1))


def compute_reference_bleu(captions, references, max_order):
    pairs, precision_product = list(zip(captions, references, strict=True)), 1.0
    for order in range(1, max_order + 1):
        matched_count = total_count = 0
        for caption, image_references in pairs:
            max_counts = Counter()
            for reference in image_references:
                max_counts |= count_ngrams(reference, order)
            matched_count += (count_ngrams(caption, order) & max_counts).total()
            total_count += count_ngrams(caption, order).total()
        precision_product *= matched_count / max(total_count, 1)
    caption_length = reference_length = 0
    for caption, image_references in pairs:
        length, lengths = len(caption.split()), [len(text.split()) for text in image_references]
        caption_length += length
        reference_length += min((abs(other - length), other) for other in lengths)[1]
    brevity_penalty = min(1, math.exp(1 - reference_length / caption_length))
    return 100 * precision_product ** (1 / max_order) * brevity_penalty


@given(st.lists(st.tuples(SENTENCES, st.lists(SENTENCES, min_size=1, max_size=4)), min_size=1))
def test_corpus_bleu_matches_its_definition_for_any_reference_count(pairs):
    captions, references = zip(*pairs, strict=True)
    expected = [compute_reference_bleu(captions, references, order) for order in (1, 2, 3, 4)]
    assert compute_corpus_bleu(captions, references) == pytest.approx(expected, abs=1e-6)


def test_bleu_standard_error_matches_the_sacrebleu_bootstrap_and_is_deterministic():
    rng = np.random.default_rng(0)
    captions, *references = (
        [" ".join(rng.choice(list("abc"), rng.integers(4, 12))) for _ in range(200)]
        for _ in range(3)
    )
    statistics = compute_bleu_statistics(captions, list(zip(*references, strict=True)))
    standard_error = estimate_bleu_standard_error(statistics)
    assert standard_error == estimate_bleu_standard_error(statistics)
    metric = BLEU(tokenize="none", smooth_method="none")
    # sacreBLEU exposes the half-width of its 95% interval only in text: "BLEU = x (μ = y ± z) ...".
    text = metric.corpus_score(captions, references, n_bootstrap=1000).format(width=4)
    half_width = float(text.split("± ")[1].split(")")[0])
    assert 1.96 * standard_error == pytest.approx(half_width, rel=0.15)
