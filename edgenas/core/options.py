"""Validating a command's options before any work starts."""

import os
import re
from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, BeforeValidator, Field, ValidationError

from edgenas.core.errors import EdgenasError, format_validation_error
from edgenas.core.records import ImageSize, Record
from edgenas.core.units import parse_bytes, parse_milliseconds

RecordT = TypeVar("RecordT", bound=Record)
PathLike = str | os.PathLike[str]

_MIN_BUDGET_BYTES = 64 * 2**20
_MIN_SIDE, _MAX_SIDE = 4, 2048


def _require_min_budget(byte_count: int) -> int:
    if byte_count < _MIN_BUDGET_BYTES:
        raise ValueError(
            f"{byte_count:,} bytes is below the minimum of 64MiB; give a unit, as in 2GiB or 800MiB"
        )
    return byte_count


Bytes = Annotated[
    int, Field(lt=2**60), BeforeValidator(parse_bytes), AfterValidator(_require_min_budget)
]
Milliseconds = Annotated[
    float, Field(gt=0, allow_inf_nan=False), BeforeValidator(parse_milliseconds)
]


def validate_options(record_type: type[RecordT], /, **options: Any) -> RecordT:
    """Build a `record_type` from the `options` that are not None. Errors name the option."""
    try:
        return record_type(**{name: value for name, value in options.items() if value is not None})
    except ValidationError as error:
        details = format_validation_error(error, as_options=True)
        raise EdgenasError(f"Bad value for {details}.") from error


def format_option(name: str) -> str:
    """Return the command-line spelling of a keyword, such as --max-images for max_images."""
    return f"--{name.replace('_', '-')}"


def parse_size(value: int | str | ImageSize | None) -> ImageSize | None:
    """Parse --image-size, which is one side or HEIGHTxWIDTH."""
    if value is None:
        return None
    text = "x".join(map(str, value)) if isinstance(value, tuple | list) else str(value)
    match = re.fullmatch(r"\s*(\d{1,9})(?:\s*[xX]\s*(\d{1,9}))?\s*", text)
    size = (int(match[1]), int(match[2] or match[1])) if match else (0, 0)
    if not all(_MIN_SIDE <= side <= _MAX_SIDE for side in size):
        raise EdgenasError(
            f"--image-size takes one side or HEIGHTxWIDTH, each from {_MIN_SIDE} to {_MAX_SIDE}, "
            f"not {text!r}."
        )
    return size
