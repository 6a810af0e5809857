"""Views of a run: the live display, and the terminal, Markdown and HTML reports."""
