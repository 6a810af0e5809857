import pytest
import torch

from edgenas.onnx_graph.conversion import convert_image_model
from edgenas.spaces.registry import parse_architecture


def test_build_declares_the_channels_and_strides_of_each_stage():
    stages = [{"width": 8, "downsample": method} for method in ("pool", "stride", "none", "pool")]
    stages[2]["block"] = "residual"
    features = (
        parse_architecture({"stem": {"width": 16, "stride": 2}, "stages": stages}).build().eval()
    )
    x = torch.rand(1, 3, 64, 64)
    for stage, channels, stride in zip(features, features.channels, features.strides, strict=True):
        x = stage(x)
        assert x.shape[1:] == (channels, 64 // stride, 64 // stride)


def test_convert_image_model_rejects_an_unsupported_layer():
    with pytest.raises(NotImplementedError, match="GELU"):
        convert_image_model(torch.nn.Sequential(torch.nn.GELU()), (8, 8))
