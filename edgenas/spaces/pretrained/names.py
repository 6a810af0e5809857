"""Parses `--space timm:...`. This module needs no torch, so invalid values fail quickly."""

import re
from pathlib import Path

from edgenas.core.errors import EdgenasError

DEFAULT_BACKBONES = (
    "mobilenetv3_small_100",
    "mobilenetv4_conv_small",
    "mobilenetv3_large_100",
    "efficientnet_b0",
    "resnet18",
)
_MAX_BACKBONE_COUNT = 8
# A comma is a separator only before a model name, so that most paths can contain commas.
_SEPARATOR = re.compile(r"\s*,\s*(?=(?:timm[:/])?[\w.-]+\s*(?:[,=]|$))")


def is_pretrained_space(space: str) -> bool:
    return space == "timm" or space.startswith("timm:")


def parse_backbone_names(space: str) -> list[str]:
    """Return the distinct backbones in `space`, as NAME or NAME=FILE with an absolute path."""
    if space == "timm":
        return list(DEFAULT_BACKBONES)
    backbones = []
    for part in _SEPARATOR.split(space):
        name, has_file, file = re.sub(r"^(\s*timm[:/])+", "", part).partition("=")
        if not re.fullmatch(r"\w[\w.-]*", name := name.strip()):
            raise EdgenasError(
                f"--space {space!r} does not name a timm model. Write timm:NAME, "
                "timm:NAME=FILE for weights in a file, or a comma-separated list of these."
            )
        backbones.append(
            f"{name}={Path(file.strip()).expanduser().absolute()}" if has_file else name
        )
    if len(backbones) > _MAX_BACKBONE_COUNT:
        raise EdgenasError(
            f"--space names {len(backbones)} backbones, and the limit is {_MAX_BACKBONE_COUNT}."
        )
    return list(dict.fromkeys(backbones))
