"""Escaping of user-supplied text for terminal output."""

import re

_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\ud800-\udfff]")


def escape_unprintable(text: str) -> str:
    """Escape control characters and surrogates, which could break a line or drive the terminal."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def format_error(error: Exception) -> str:
    """Return `error` as one printable line."""
    return f"Error: {escape_unprintable(' '.join(str(error).splitlines()))}"
