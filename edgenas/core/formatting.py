"""Formats numbers and labels in the same way in every message and report."""


def format_count(count: int, noun: str) -> str:
    """Return text such as "1 image" or "1,200 images"."""
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def format_short_count(count: int) -> str:
    """Return `count` to three significant digits with an SI prefix, such as "4.42M"."""
    rounded = float(f"{count:.3g}")
    power = min((len(str(int(rounded))) - 1) // 3, 3)
    return f"{rounded / 1000**power:g}{('', 'k', 'M', 'G')[power]}"


def format_epochs(epochs: float) -> str:
    """Return `epochs` as an integer from 10 up, and to two significant digits below 10."""
    return f"{epochs:.0f}" if epochs >= 10 else f"{epochs:.2g}"


def format_epoch_count(epochs: float) -> str:
    """Return text such as "1 epoch" or "0.37 epochs"."""
    count = format_epochs(epochs)
    return "1 epoch" if count == "1" else f"{count} epochs"


def capitalize_label(label: str) -> str:
    """Capitalize a lower-case label, and leave an abbreviation such as "mAP" unchanged."""
    return label.capitalize() if label.islower() else label
