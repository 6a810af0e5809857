"""The interface through which long-running work reports to the user."""

import sys

from edgenas.runner.text import escape_unprintable


def print_warning(text: str) -> None:
    """Print `text` on stderr, with control characters escaped."""
    print(escape_unprintable(text), file=sys.stderr)


class ProgressReporter:
    """Prints warnings and discards everything else. Subclasses add a display."""

    def start_stage(self, name: str) -> None:
        """Name the work that begins now, and reset its progress to 0."""

    def set_progress(self, fraction: float) -> None:
        """Set the completed fraction of the current stage or job, from 0 to 1."""

    def refresh(self) -> None:
        """Redraw the display. Call this periodically while waiting."""

    def show_warning(self, text: str) -> None:
        """Show a message that the user must see, even with --quiet."""
        print_warning(text)

    def show_info(self, text: str) -> None:
        """Show a message that --quiet hides."""
