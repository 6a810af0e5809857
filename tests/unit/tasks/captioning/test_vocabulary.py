import pytest

from edgenas.tasks.captioning.vocabulary import (
    PADDING,
    build_vocabulary,
    encode_captions,
    tokenize_caption,
)


@pytest.mark.parametrize(
    ("caption", "expected"),
    [
        ("A dog's T-shirt, isn't it?", "a dog 's t-shirt isn't it"),
        ("a dog 's ball -- 2 of them", "a dog 's ball 2 of them"),
        ("Cafe\u0301\xa0d\u2019été", "café d'été"),
        ("एक कुत्ता", "एक कुत्ता"),
        ("两只dog在跑。", "两 只 dog 在 跑"),
    ],
)
def test_tokenize_caption_normalizes_case_punctuation_and_unicode(caption, expected):
    assert tokenize_caption(caption) == expected.split()


def test_build_vocabulary_drops_rare_words_within_unknown_limit():
    assert build_vocabulary(["b a"] * 50 + ["a rare"])[2:] == ["a", "b"]
    assert build_vocabulary(["b a", "a rare"])[2:] == ["a", "b", "rare"]


def test_encode_captions_pads_and_truncates():
    rows = encode_captions(["b", "a what b a"], ["<end>", "<unknown>", "a", "b"], 3)
    assert rows.tolist() == [[3, 0, PADDING], [2, 1, 3]]
