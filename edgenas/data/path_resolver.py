"""Resolving the image paths of an annotation file to files on disk."""

import os
import posixpath
import unicodedata
from collections import defaultdict
from functools import cached_property
from pathlib import PureWindowsPath

from edgenas.core.errors import EdgenasError
from edgenas.runner.images import find_images


class ImagePathResolver:
    """Finds images under `root`, also by paths that are incomplete or from another machine."""

    def __init__(self, root: str) -> None:
        self._root = root

    def resolve_path(self, listed_path: str, location: str) -> str | None:
        """Return the path of the matching file, relative to the root, or None if there is none.

        `listed_path` may lack leading directories or the extension. If it is ambiguous, the error
        names `location`, such as "line 3".
        """
        path = posixpath.normpath(listed_path.replace("\\", "/"))
        if os.path.isfile(posixpath.join(self._root, path)):  # noqa: PTH113 - Path is slower
            return os.path.relpath(path, self._root) if path.startswith("/") else path
        *directories, name = _normalize_path(path).split("/")
        is_absolute = bool(PureWindowsPath(path).root)
        matches_by_depth = defaultdict(list)
        for candidate in self._paths_by_name.get(name, ()):
            candidate_directories = _normalize_path(candidate).split("/")[:-1]
            depth = len(directories)
            if is_absolute:  # its leading directories are those of another machine
                depth = min(depth, len(candidate_directories))
            if candidate_directories[::-1][:depth] == directories[::-1][:depth]:
                matches_by_depth[depth].append(candidate)
        if not matches_by_depth:
            return None
        matches = matches_by_depth[max(matches_by_depth)]
        if len(matches) > 1:
            raise EdgenasError(
                f"{listed_path!r} on {location} could be {matches[0]!r} or {matches[1]!r}. "
                f"Specify its full path, relative to {self._root}."
            )
        return matches[0]

    @cached_property
    def _paths_by_name(self) -> dict[str, list[str]]:
        """The relative paths of all images, by normalized file name with and without extension."""
        paths_by_name = defaultdict(list)
        for absolute_path in find_images(self._root):
            name = _normalize_path(posixpath.basename(absolute_path))
            relative_path = os.path.relpath(absolute_path, self._root)
            for key in (name, name.rpartition(".")[0]):
                paths_by_name[key].append(relative_path)
        return paths_by_name


def _normalize_path(path: str) -> str:
    """Remove the differences of case and Unicode composition that Windows and macOS ignore."""
    return unicodedata.normalize("NFC", path).lower()
