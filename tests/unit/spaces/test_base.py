import numpy as np
import pytest
import torch

from edgenas import EdgenasError
from edgenas.onnx_graph.conversion import convert_to_onnx
from edgenas.runner.onnxruntime_backend import open_session
from edgenas.spaces.base import FeatureExtractor, StridedPointwise
from edgenas.spaces.registry import parse_architecture
from tests.support.networks import EVERY_LAYER, EVERY_OP, randomize_batch_norm
from tests.support.spaces import assert_feature_maps_match_module

EDGE = {"stem": {"width": 8}, "stages": [{"width": 16, "downsample": "stride"}, {"width": 24}]}


class StageOutputs(torch.nn.Module):
    def __init__(self, features):
        super().__init__()
        self.features = features

    def forward(self, images):
        return self.features.compute_stage_outputs(images)


def test_get_stage_indices_returns_the_last_stage_of_each_stride():
    features = FeatureExtractor({name: [] for name in "abcde"}, [8] * 5, [2, 4, 4, 8, 8])
    assert features.get_stage_indices([8, 2, 4]) == [4, 0, 2]
    with pytest.raises(EdgenasError, match=r"stride 16 \(available strides: 2, 4, 8\)"):
        features.get_stage_indices([4, 16])


@pytest.mark.parametrize(
    "architecture", [EDGE, EVERY_OP, EVERY_LAYER], ids=["edge", "darts", "timm"]
)
def test_stage_outputs_convert_to_onnx(architecture):
    spec = parse_architecture(architecture)
    module = randomize_batch_norm(StageOutputs(spec.build()))
    images = torch.rand(1, 3, *spec.input_size)
    names = [f"map{index}" for index in range(len(module.features.strides))]
    model = convert_to_onnx(module, {"input": images.numpy()}, names)
    outputs = open_session(model.SerializeToString(), 1).run(names, {"input": images.numpy()})
    for actual, expected in zip(outputs, module(images), strict=True):
        np.testing.assert_allclose(actual, expected.detach(), rtol=1e-3, atol=1e-4)
    assert_feature_maps_match_module(spec)


@pytest.mark.parametrize("channels", [4, 8, 12])
def test_strided_pointwise_gradients_are_correct_for_few_channels_and_wide_maps(channels):
    conv = StridedPointwise(channels, 4).to(memory_format=torch.channels_last)
    x = torch.randn(5, channels, 28, 224).contiguous(memory_format=torch.channels_last)
    exact = torch.nn.functional.conv2d(x.requires_grad_().double(), conv.weight.double(), stride=2)
    actual, expected = (
        torch.autograd.grad(y.square().mean(), [x, conv.weight]) for y in (conv(x), exact)
    )
    torch.testing.assert_close(actual, expected)
