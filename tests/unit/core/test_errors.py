from typing import Literal

import pytest
from pydantic import Field

from edgenas.core.errors import EdgenasError
from edgenas.core.options import validate_options
from edgenas.core.records import Record


class Options(Record):
    blocks: tuple[Literal["plain", "residual"], ...] = Field(min_length=1)


def get_message(blocks):
    with pytest.raises(EdgenasError) as raised:
        validate_options(Options, blocks=blocks)
    return str(raised.value)


def test_an_invalid_item_is_named_and_its_sequence_is_not_reported_as_too_short():
    assert get_message(["residul"]) == (
        "Bad value for --blocks.0: Input should be 'plain' or 'residual', not 'residul'."
    )


def test_an_empty_sequence_is_reported_as_too_short():
    assert "at least 1 item" in get_message([])


def test_a_long_value_is_abbreviated():
    assert len(get_message(["x" * 10_000])) < 200
