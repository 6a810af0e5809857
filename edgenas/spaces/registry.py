"""Parses an architecture of any space, from its JSON form or from a user's genotype file."""

import json
from collections.abc import Callable
from pathlib import Path

from pydantic import ValidationError

from edgenas.core.errors import EdgenasError, format_validation_error
from edgenas.core.files import read_user_text
from edgenas.core.records import Architecture, ImageSize
from edgenas.spaces.base import HEAD_KEY, ArchitectureSpec, remove_head
from edgenas.spaces.darts.spec import DartsSpec
from edgenas.spaces.darts.text import find_genotype, format_genotype
from edgenas.spaces.edge.spec import EdgeSpec
from edgenas.spaces.pretrained.spec import PretrainedSpec

_SPEC_PARSERS: dict[str, Callable[[Architecture], ArchitectureSpec]] = {
    "edge": EdgeSpec.model_validate,
    "darts": DartsSpec.model_validate,
    "timm": PretrainedSpec.model_validate,
}
_MAX_FILE_MIB = 16  # a genotype file may be the whole log of a search


def parse_architecture(architecture: Architecture) -> ArchitectureSpec:
    """Validate `architecture` and return its backbone's spec. The "head" key is ignored."""
    space = str(architecture.get("space", "edge"))
    if space not in _SPEC_PARSERS:
        raise EdgenasError(f"There is no space {space!r}. Use one of {', '.join(_SPEC_PARSERS)}.")
    try:
        return _SPEC_PARSERS[space](remove_head(architecture))
    except ValidationError as error:
        raise EdgenasError(
            f"The network is not valid: {format_validation_error(error)}."
        ) from error


def read_genotype_file(
    path: Path,
    input_size: ImageSize | None = None,
    cells: int | None = None,
    channels: int | None = None,
    show_warning: Callable[[str], None] = lambda message: None,
) -> Architecture:
    """Return the validated architecture in a JSON or `Genotype(...)` file, with any head config.

    `input_size`, `cells` and `channels` override the file's values unless they are None.
    """
    text = read_user_text(path, "genotype file", _MAX_FILE_MIB)
    architecture = _parse_genotype_file(text, path, show_warning)
    if architecture.get("space") != "darts" and (cells, channels) != (None, None):
        raise EdgenasError(
            f"--cells and --channels apply only to a network of DARTS cells, and {path} is not "
            "one. Remove these options."
        )
    if cells is not None and isinstance(architecture.get("cells"), list):
        raise EdgenasError(
            f"--cells {cells} cannot change the cell count, because {path} lists each cell. "
            "Remove the option, or edit the file."
        )
    sizes = {"input_size": input_size, "cells": cells, "channels": channels}
    overrides = {key: value for key, value in sizes.items() if value is not None}
    validated = parse_architecture(architecture | overrides).model_dump(mode="json")
    if HEAD_KEY in architecture:
        validated[HEAD_KEY] = architecture[HEAD_KEY]
    return validated


def format_genotype_text(architecture: Architecture) -> str | None:
    """Return the DARTS `Genotype(...)` text, or None unless the cells share two wirings."""
    spec = parse_architecture(architecture)
    if isinstance(spec, DartsSpec) and spec.normal and spec.reduce:
        return format_genotype(spec.normal, spec.reduce)
    return None


def _parse_genotype_file(
    text: str, path: Path, show_warning: Callable[[str], None]
) -> Architecture:
    try:
        match = find_genotype(text)
    except EdgenasError as error:
        raise EdgenasError(f"Cannot use the genotype file {path}: {error}.") from error
    if match is not None:
        if match.genotype_count > 1:
            show_warning(
                f"{path} contains {match.genotype_count} genotypes. "
                f"Using the last one, on line {match.line}."
            )
        return {"space": "darts", **match.wirings}
    try:
        architecture = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise EdgenasError(
            f"The genotype file {path} contains no Genotype(...), and is not valid JSON: {error}."
        ) from error
    if not isinstance(architecture, dict):
        raise EdgenasError(f'The genotype file {path} must be an object with "stem" and "stages".')
    if not isinstance(head := architecture.get(HEAD_KEY, {}), dict):
        raise EdgenasError(
            f'"{HEAD_KEY}" in the genotype file {path} must be an object, not {head!r:.40}.'
        )
    return architecture
