import pytest

from edgenas.spaces.pretrained.names import parse_backbone_names


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("timm:resnet18", ["resnet18"]),
        ("timm:timm/resnet18.a1_in1k, timm:resnet50", ["resnet18.a1_in1k", "resnet50"]),
        ("timm:a=/x,y/w.pth,b,b", ["a=/x,y/w.pth", "b"]),
    ],
)
def test_parse_backbone_names_accepts_prefixes_files_and_lists(text, expected):
    assert parse_backbone_names(text) == expected
