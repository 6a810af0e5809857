"""Parsing of the durations and memory sizes in profiles and options."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from edgenas.core.units import parse_bytes, parse_milliseconds, parse_seconds
from tests.support.memory import GIB, MIB


@given(st.integers(0, 99), st.integers(0, 99), st.integers(0, 99), st.sampled_from(["", " "]))
def test_parse_seconds_sums_components(hours, minutes, seconds, separator):
    text = f"{hours}h{separator}{minutes}{separator}min{separator}{seconds}S"
    assert parse_seconds(text) == 3600 * hours + 60 * minutes + seconds


@given(st.text("0123456789.hms e-,", max_size=12))
def test_parse_seconds_returns_duration_or_raises_value_error(text):
    try:
        assert parse_seconds(text) >= 0
    except ValueError as error:
        assert "write it like" in str(error)


def test_duration_parsers_reject_wrong_unit():
    assert parse_milliseconds(" 2 ms") == 2
    for parse, text in [(parse_seconds, "500ms"), (parse_milliseconds, "2s")]:
        with pytest.raises(ValueError, match="write it like"):
            parse(text)


@given(
    st.floats(0.001, 999).map(lambda number: round(number, 3)),
    st.sampled_from([("GiB", GIB), ("G", GIB), ("Gi", GIB), ("GB", 10**9), ("MiB", MIB), ("", 1)]),
    st.sampled_from([str, str.lower, str.upper]),
    st.sampled_from(["", " "]),
)
def test_parse_bytes_accepts_units(number, unit, case, space):
    assert parse_bytes(case(f"{space}{number}{space}{unit[0]}")) == round(number * unit[1])


@pytest.mark.parametrize("text", ["", "GiB", "-1GiB", "1,5GiB", "2 gigs", "nan", "50%"])
def test_parse_bytes_rejects_invalid_text(text):
    with pytest.raises(ValueError, match="write it like 2GiB"):
        parse_bytes(text)
