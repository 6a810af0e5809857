"""Readers for /proc and /sys, where any file may be absent or unreadable."""

from pathlib import Path


def read_text(path: Path) -> str:
    """Return the contents of `path`, or "" if it cannot be read."""
    try:
        # A sensor that is powered off fails with EAGAIN, for which read_bytes returns None.
        return (path.read_bytes() or b"").decode(errors="replace")
    except OSError:
        return ""


def read_number(path: Path, scale: float = 1) -> float | None:
    """Return the integer in `path` times `scale`, or None if there is no integer."""
    try:
        return int(read_text(path)) * scale
    except ValueError:
        return None


def read_counters(path: Path) -> dict[str, int]:
    """Parse the `name value` lines of a file such as meminfo, with sizes converted to bytes."""
    lines = (line.split() for line in read_text(path).splitlines())
    return {
        fields[0].rstrip(":"): int(fields[1]) * (1024 if fields[-1] == "kB" else 1)
        for fields in lines
        if len(fields) > 1 and fields[1].isdigit()
    }
