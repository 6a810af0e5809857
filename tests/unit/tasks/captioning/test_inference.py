import itertools

import numpy as np
import pytest
import torch
from torch.nn import functional

from edgenas.runner.predictors.beam_search import END, Decoding, beam_search
from edgenas.tasks.captioning.inference import create_decoding
from tests.support.captioners import (
    LARGE_MAP_ARCHITECTURE,
    encode_random_images,
    run_reference_decoder,
)


@pytest.mark.parametrize("seed", range(4))
def test_exhaustive_beam_finds_the_best_caption_and_its_attention(seed):
    architecture = LARGE_MAP_ARCHITECTURE | {"input_size": [4, 4]}
    network, outputs, _ = encode_random_images(architecture, 2, seed)
    captions = [
        [*words, END][:3]
        for length in (1, 2, 3)
        for words in itertools.product((2, 3, 4), repeat=length)
    ]
    width = len(captions)
    hypotheses = beam_search(create_decoding(network.decoder, outputs, width), width, 3)
    for image_index, (token_ids, mean_log_probability, attention) in enumerate(hypotheses):
        results = []
        for tokens in captions:
            logits, weights = run_reference_decoder(network.decoder, outputs, image_index, tokens)
            score = -functional.cross_entropy(logits, torch.tensor(tokens)).item()
            results.append((score, tokens, weights))
        best_score, best_tokens, best_attention = max(results, key=lambda result: result[0])
        assert token_ids == [token for token in best_tokens if token != END]
        assert mean_log_probability == pytest.approx(best_score, abs=1e-4)
        np.testing.assert_allclose(attention, best_attention[: len(token_ids)], atol=1e-4)


def test_beam_search_replaces_the_greedy_first_word():
    # By the previous word: the probabilities of <end>, <unknown>, a and b.
    probabilities = [
        [0.5, 0.3, 0.11, 0.09],
        [0.25, 0.25, 0.25, 0.25],
        [0.3, 0.4, 0.15, 0.15],
        [0.97, 0.01, 0.01, 0.01],
    ]

    def run_step(words, hidden, cell):
        return np.log(probabilities)[words], hidden, hidden, cell

    decoding = Decoding(run_step, np.zeros((1, 1)), np.zeros((1, 1)))
    assert [beam_search(decoding, width, 5)[0].word_ids for width in (1, 2, 9)] == [[2], [3], [3]]
