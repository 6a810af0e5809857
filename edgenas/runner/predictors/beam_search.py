"""Batched beam search over a decoder's step function. A beam width of 1 is greedy decoding."""

from __future__ import annotations

from typing import Callable, NamedTuple, Sequence

import numpy as np

RESERVED_WORDS = ("<end>", "<unknown>")
END, UNKNOWN = 0, 1
"""The IDs of `RESERVED_WORDS`. END is also the decoder's input before the first word."""
MAX_BEAM_WIDTH = 32

DecoderStep = Callable[[np.ndarray, np.ndarray, np.ndarray], Sequence[np.ndarray]]
"""Maps each beam's (last word ID, hidden state, cell state) to (next-word log-probabilities,
attention, next hidden state, next cell state). An image's beams are consecutive rows."""


class Decoding(NamedTuple):
    """A decoder bound to a batch of encoded images. The initial states have one row per image."""

    step: DecoderStep
    hidden: np.ndarray
    cell: np.ndarray


class Hypothesis(NamedTuple):
    """The best hypothesis for one image."""

    word_ids: list[int]
    """The word IDs, without END."""
    mean_log_probability: float
    attention: np.ndarray
    """Words x grid positions."""


def beam_search(decoding: Decoding, beam_width: int, max_words: int) -> list[Hypothesis]:
    """Return each image's hypothesis with the highest mean log-probability per word.

    The mean is used because the sum favors short captions. Finished hypotheses stay in the beam.
    """
    image_count = len(decoding.hidden)
    row_count = image_count * beam_width
    hidden, cell = (state.repeat(beam_width, axis=0) for state in (decoding.hidden, decoding.cell))
    first_rows = np.arange(image_count)[:, None] * beam_width
    scores = np.where(np.arange(row_count) % beam_width, -np.inf, 0).astype(np.float32)
    word_ids = np.full(row_count, END, np.int32)
    is_finished, lengths = np.zeros(row_count, bool), np.zeros(row_count)
    history: list[tuple[np.ndarray, ...]] = []
    while len(history) < max_words and not is_finished.all():
        log_probabilities, attention, hidden, cell = decoding.step(word_ids, hidden, cell)
        candidate_scores = scores[:, None] + log_probabilities
        candidate_scores[:, UNKNOWN if history else [END, UNKNOWN]] = -np.inf
        candidate_scores[is_finished] = -np.inf
        candidate_scores[is_finished, END] = scores[is_finished]
        top_indices, scores = _pop_top_k(candidate_scores.reshape(image_count, -1), beam_width)
        beam_indices, word_ids = np.divmod(top_indices, candidate_scores.shape[1])
        parents, word_ids = (first_rows + beam_indices).ravel(), word_ids.ravel().astype(np.int32)
        lengths = (lengths + ~is_finished)[parents]
        hidden, cell = hidden[parents], cell[parents]
        is_finished = (word_ids == END) | (scores == -np.inf)
        history.append((parents, word_ids, attention))

    mean_scores = scores / lengths
    best_rows = first_rows[:, 0] + mean_scores.reshape(image_count, beam_width).argmax(axis=1)
    sequences, attentions = _backtrack(history, best_rows)
    return [
        Hypothesis(sequence[sequence != END].tolist(), score, attention[sequence != END])
        for sequence, score, attention in zip(
            sequences, mean_scores[best_rows].tolist(), attentions
        )
    ]


def _backtrack(
    history: list[tuple[np.ndarray, ...]], rows: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the word IDs and the attention, by step, of the hypotheses that end in `rows`."""
    word_steps, attention_steps = [], []
    for parents, word_ids, attention in reversed(history):
        word_steps.append(word_ids[rows])
        rows = parents[rows]
        attention_steps.append(attention[rows])
    return np.stack(word_steps[::-1], axis=1), np.stack(attention_steps[::-1], axis=1)


def _pop_top_k(scores: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices (rows x k) and flattened values of each row's `k` largest scores.

    Overwrites those scores with -inf. For a small `k`, repeated argmax is faster than a partition.
    """
    rows, indices, values = np.arange(len(scores)), [], []
    for _ in range(k):
        indices.append(scores.argmax(axis=1))
        values.append(scores[rows, indices[-1]])
        scores[rows, indices[-1]] = -np.inf
    return np.array(indices).T, np.array(values).T.ravel()
