"""Caption tokenization, vocabulary construction, and encoding as token ids."""

import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np
import regex

from edgenas.runner.predictors.beam_search import END, RESERVED_WORDS, UNKNOWN

PADDING = -1
# These scripts have no spaces between words, so every character is a token.
_UNSPACED_SCRIPTS = r"\p{Han}\p{Hiragana}\p{Katakana}"
_LETTERS = rf"[\w--[{_UNSPACED_SCRIPTS}]]+"
_WORD_REGEX = regex.compile(
    rf"(?V1)[{_UNSPACED_SCRIPTS}]|'s\b|{_LETTERS}(?:(?:-|'(?!s\b)){_LETTERS})*"
)
_DEFAULT_MIN_WORD_COUNT = 5
_MAX_UNKNOWN_FRACTION = 0.05
_MAX_VOCABULARY_SIZE = 20_000


def tokenize_caption(caption: str) -> list[str]:
    """Return the words in lower case and without punctuation, as captioning papers do for BLEU."""
    text = unicodedata.normalize("NFKC", caption).lower()
    return _WORD_REGEX.findall(text.replace("\N{RIGHT SINGLE QUOTATION MARK}", "'"))


def build_vocabulary(captions: Iterable[str]) -> list[str]:
    """Return the reserved words, then the words of the tokenized `captions` by descending count.

    Words that occur fewer than 5 times are dropped. That threshold is lowered until the dropped
    words are at most 5% of all tokens.
    """
    counts = Counter(word for caption in captions for word in caption.split())
    max_unknown_count = _MAX_UNKNOWN_FRACTION * counts.total()
    min_count = next(
        threshold
        for threshold in range(_DEFAULT_MIN_WORD_COUNT, 0, -1)
        if sum(count for count in counts.values() if count < threshold) <= max_unknown_count
    )
    ranked = sorted((-count, word) for word, count in counts.items() if count >= min_count)
    return [*RESERVED_WORDS, *(word for _, word in ranked[:_MAX_VOCABULARY_SIZE])]


def encode_captions(captions: Sequence[str], vocabulary: Sequence[str], length: int) -> np.ndarray:
    """Return an int16 row per caption: its token ids and END, truncated or padded to `length`."""
    id_by_word = {word: token_id for token_id, word in enumerate(vocabulary)}
    rows = np.full((len(captions), length), PADDING, np.int16)
    for row, caption in zip(rows, captions, strict=True):
        token_ids = [*(id_by_word.get(word, UNKNOWN) for word in caption.split()), END][:length]
        row[: len(token_ids)] = token_ids
    return rows
