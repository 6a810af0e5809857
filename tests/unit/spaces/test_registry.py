import json

import pytest

from edgenas import EdgenasError
from edgenas.spaces.registry import parse_architecture, read_genotype_file
from tests.support.networks import (
    EVERY_LAYER,
    EVERY_OP,
)
from tests.support.spaces import (
    read_genotype_text,
)

EDGE = {"stem": {"width": 8}, "stages": [{"width": 16, "downsample": "stride"}, {"width": 24}]}


@pytest.mark.parametrize(
    "architecture", [EDGE, EVERY_OP, EVERY_LAYER], ids=["edge", "darts", "timm"]
)
def test_the_head_is_ignored_by_parsing_and_preserved_by_reading(tmp_path, architecture):
    head = {"head": {"width": 16, "strides": [8, 16]}}
    spec = parse_architecture(architecture)
    assert parse_architecture(architecture | head) == spec
    expected = spec.model_dump(mode="json")
    assert read_genotype_text(tmp_path, json.dumps(architecture)) == expected
    assert read_genotype_text(tmp_path, json.dumps(architecture | head)) == expected | head


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"stem": {"width": 8},}', "not valid JSON"),
        ('{"head": 3}', '"head" in .* must be an object, not 3'),
        ("[1, 2]", "must be an object"),
        ('{"space": "other"}', "no space 'other'"),
        ('{"stem": {"width": 8}, "stages": [{"width": 8, "block": "x"}]}', "stages.0.block"),
        (
            '{"stem": {"width": 8}, "stages": [{"width": 2048, "depth": 32}]}',
            "limit is 100,000,000",
        ),
        (
            '{"stem": {"width": 8}, "stages": [{"width": 8, "block": "fused", "kernel": 2}]}',
            "plain",
        ),
        (
            '{"stem": {"width": 8}, "stages": [{"width": 8, "depth": 16, "padded": false}]}',
            "empty after stage 1",
        ),
    ],
)
def test_read_genotype_file_reports_invalid_json(tmp_path, text, message):
    (tmp_path / "net.json").write_text(text)
    with pytest.raises(EdgenasError, match=message):
        read_genotype_file(tmp_path / "net.json")
