"""Access to the files of a bundle, in a directory or in memory."""

from __future__ import annotations

import contextlib
import json
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any, Callable, Dict, Iterator, Mapping, NamedTuple, Union

from .errors import EdgenasError

if TYPE_CHECKING:
    import numpy as np

BUNDLE_FORMAT = 1
MANIFEST_NAME = "bundle.json"

GraphRunner = Callable[[Dict[str, "np.ndarray"]], Dict[str, "np.ndarray"]]
"""Runs one graph in any runtime: maps its inputs to its outputs, both by name."""


class InMemoryBundle(NamedTuple):
    """A bundle whose graphs the caller runs. Any predictor accepts one in place of a path."""

    files: Mapping[str, bytes]
    """bundle.json and the task's own files, by name. ONNX files are not read."""
    graphs: Mapping[str, GraphRunner]


BundleSource = Union[str, "os.PathLike[str]", InMemoryBundle]


def read_file(bundle: BundleSource, name: str) -> bytes:
    if isinstance(bundle, InMemoryBundle):
        return bundle.files[name]
    return (Path(bundle).expanduser() / name).read_bytes()


def read_manifest(bundle: BundleSource) -> dict[str, Any]:
    """Return the parsed bundle.json. Raises if it is missing, invalid or of a newer format."""
    if not isinstance(bundle, InMemoryBundle):
        directory = Path(bundle).expanduser()
        if not (directory / MANIFEST_NAME).is_file():
            hint = (
                f"Pass {directory / 'bundle'}."
                if (directory / "bundle" / MANIFEST_NAME).is_file()
                else "`edgenas export` writes one."
            )
            raise EdgenasError(f"{directory} is not a bundle: it has no {MANIFEST_NAME}. {hint}")
    with wrap_bundle_errors(bundle):
        manifest: dict[str, Any] = json.loads(read_file(bundle, MANIFEST_NAME))
        if manifest["format"] > BUNDLE_FORMAT:
            raise ValueError(
                f"a newer edgenas wrote it in format {manifest['format']}, and this version reads "
                f"formats up to {BUNDLE_FORMAT}. Upgrade edgenas, or use the bundle's run.py."
            )
    return manifest


@contextlib.contextmanager
def wrap_bundle_errors(bundle: BundleSource) -> Iterator[None]:
    """Convert the errors of a missing or malformed file to an EdgenasError that names `bundle`."""
    try:
        yield
    except (OSError, ValueError, KeyError, TypeError) as error:
        location = "in memory" if isinstance(bundle, InMemoryBundle) else Path(bundle).expanduser()
        raise EdgenasError(f"Cannot open the bundle {location}: {error}") from error
