"""Parsing and formatting durations, latencies and memory sizes."""

import math
import re

_MAX_TEXT_LENGTH = 40
_NUMBER = r"(\d+\.?\d*|\.\d+)"
_SECONDS_PER_UNIT = {"h": 3600, "m": 60, "s": 1}
_DURATION_PART = rf"{_NUMBER}\s*(h(?:ours?|rs?)?|m(?:in(?:ute)?s?)?|s(?:ec(?:ond)?s?)?)\s*"


def parse_seconds(value: object) -> object:
    """Convert text such as "90", "10m" or "1h30m" to seconds. Other types pass through."""
    if not isinstance(value, str):
        return value
    text = value.strip().lower()
    if re.fullmatch(_NUMBER, text):
        return float(text)
    if len(text) > _MAX_TEXT_LENGTH or not re.fullmatch(f"(?:{_DURATION_PART})+", text):
        raise ValueError(f"{value!r} is not a duration; write it like 90s, 10m or 1h30m")
    parts = re.findall(_DURATION_PART, text)
    return sum(float(number) * _SECONDS_PER_UNIT[unit[0]] for number, unit in parts)


def parse_milliseconds(value: object) -> object:
    """Convert text such as "0.5" or "2ms" to milliseconds. Other types pass through."""
    if not isinstance(value, str):
        return value
    try:
        return float(value.strip().lower().removesuffix("ms"))
    except ValueError:
        raise ValueError(f"{value!r} is not in milliseconds; write it like 0.5 or 2ms") from None


def parse_bytes(value: object) -> object:
    """Convert text such as "2GiB", "1.5G" or "800MB" to bytes. Only "kB" to "TB" are decimal."""
    if not isinstance(value, str):
        return round(value) if isinstance(value, float) and math.isfinite(value) else value
    match = re.fullmatch(rf"{_NUMBER}\s*(?:([kmgt])(ib?|b)?|b)?", value.strip().lower())
    if len(value) > _MAX_TEXT_LENGTH or not match:
        raise ValueError(f"{value!r} is not an amount of memory; write it like 2GiB or 800MiB")
    number, prefix, suffix = match.groups()
    power = " kmgt".index(prefix or " ")
    return round(float(number) * (1000 if suffix == "b" else 1024) ** power)


def format_bytes(byte_count: float) -> str:
    return (
        f"{byte_count / 2**30:.2f} GiB" if byte_count >= 2**30 else f"{byte_count / 2**20:.0f} MiB"
    )
