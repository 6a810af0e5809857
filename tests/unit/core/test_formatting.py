from edgenas.core.formatting import (
    capitalize_label,
    format_count,
    format_epoch_count,
    format_short_count,
)


def test_format_short_count_keeps_three_significant_digits():
    counts = 0, 960, 1280, 999_600, 4_422_592, 12 * 10**12
    assert list(map(format_short_count, counts)) == ["0", "960", "1.28k", "1M", "4.42M", "12000G"]


def test_format_count_uses_singular_only_for_one():
    texts = [format_count(count, "image") for count in (0, 1, 1200)]
    assert texts == ["0 images", "1 image", "1,200 images"]


def test_format_epoch_count_pluralizes_the_rounded_value():
    texts = list(map(format_epoch_count, (0.368, 1.004, 12.14)))
    assert texts == ["0.37 epochs", "1 epoch", "12 epochs"]


def test_capitalize_label_preserves_abbreviations():
    labels = list(map(capitalize_label, ("accuracy", "BLEU-4", "mAP")))
    assert labels == ["Accuracy", "BLEU-4", "mAP"]
