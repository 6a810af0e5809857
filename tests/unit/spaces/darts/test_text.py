import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from edgenas import EdgenasError
from edgenas.spaces.darts.text import find_genotype
from edgenas.spaces.registry import format_genotype_text, parse_architecture, read_genotype_file
from tests.support.spaces import (
    NASNET,
    PDARTS,
    generate_wirings,
    read_genotype_text,
)


@given(generate_wirings(), generate_wirings())
def test_genotype_text_round_trips(normal, reduce):
    text = format_genotype_text({"space": "darts", "normal": normal, "reduce": reduce})
    parsed = json.loads(json.dumps(find_genotype(text).wirings))
    assert parsed == {"normal": normal, "reduce": reduce}


@given(st.integers(0, len(PDARTS)), st.integers(0, 9), st.text("()[]',=#\n\0 x1-*", max_size=4))
def test_corrupt_text_is_parsed_or_raises_edgenas_error(start, length, insert):
    try:
        match = find_genotype(PDARTS[:start] + insert + PDARTS[start + length :])
        assert (
            match is None
            or parse_architecture({"space": "darts", **match.wirings}).format_summary()
        )
    except EdgenasError as error:
        assert "line 1" in str(error) or "not valid" in str(error)


@pytest.mark.parametrize(
    "text",
    [
        f"10/12 03:14 PM genotype = {NASNET}\nepoch 2 (of 2)\n10/12 genotype = {PDARTS} (best)\n",
        f"Genotype = namedtuple('Genotype', 'a b')\nPDARTS = {PDARTS}".replace("), (", "), # )\n("),
        "\ufeff" + PDARTS.replace("range(2, 6)", "list(range(2,6))").replace("'", '"') + "\r\n",
        PDARTS.replace("('", "(\u2018").replace("',", "\u2019,"),
        PDARTS.replace("normal=", "").replace("normal_concat=", ""),
    ],
    ids=["log", "source", "Windows", "word processor", "positional"],
)
def test_common_text_variants_parse_identically(tmp_path, text):
    warnings = []
    assert read_genotype_text(tmp_path, text, show_warning=warnings.append) == read_genotype_text(
        tmp_path, PDARTS
    )
    assert [warning.endswith("line 3.") for warning in warnings] == ([True] if "PM" in text else [])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"A = {NASNET}\nB = {PDARTS}", "several genotypes \\(A, B\\)"),
        (PDARTS[:-1], "closing parenthesis is missing"),
        (PDARTS.replace("range(2, 6)", "__import__('os').getpid()"), "only lists, strings"),
        (PDARTS.replace("range(2, 6)", f"range({10**30})"), "normal: concat must name"),
        (PDARTS.replace("reduce=", "shrink="), "its fields must be"),
        (PDARTS.replace("avg_pool_3x3", "none"), "'none' is valid only in a supernet"),
        (PDARTS.replace("'dil_conv_5x5', 4", "'dil_conv_5x5', 5"), "node 5 from state 5"),
        (PDARTS.replace("range(2, 6)", "[5]"), "state 2 is unused"),
        ('{"space": "darts", "cells": 3}', "either normal and reduce"),
    ],
)
def test_invalid_genotype_text_is_reported(tmp_path, text, message):
    with pytest.raises(EdgenasError, match=message):
        read_genotype_text(tmp_path, text)


def test_numpy_scalars_grouped_edges_and_comments_parse_identically(tmp_path):
    def read_source(text):
        (tmp_path / "genotypes.py").write_text(text)
        return read_genotype_file(tmp_path / "genotypes.py")

    edges = "('sep_conv_3x3', 0), ('skip_connect', 1)"
    plain = f"Genotype(normal=[{edges}], normal_concat=[2], reduce=[{edges}], reduce_concat=[2])"
    assert read_source(plain) == read_source(plain.replace(", 1)", ", np.int64(1))"))
    assert read_source(plain) == read_source(plain.replace(edges, f"[{edges}]"))
    assert read_source(plain) == read_source(
        f"MINE = {plain}\n  # OLD = {plain.replace('3x3', '5x5')}"
    )
