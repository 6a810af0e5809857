import pytest
import torch
from torch import nn

from edgenas import EdgenasError
from edgenas.training.model import Network
from tests.support.networks import build_classifier
from tests.support.training import SMALL_ARCHITECTURE

PYRAMID_ARCHITECTURE = {
    "input_size": [16, 24],
    "stem": {"width": 8, "stride": 2},
    "stages": [{"width": width, "downsample": "stride"} for width in (16, 24)],
}


class PassThroughHead(nn.Module):
    def forward(self, *feature_maps):
        return feature_maps


class ConfiguredHeadBuilder:
    def get_head_strides(self, config):
        return config["strides"]

    def build_head(self, channels, config):
        self.arguments = list(channels), config
        return PassThroughHead()


def test_network_passes_the_head_its_config_and_feature_maps():
    builder, config = ConfiguredHeadBuilder(), {"strides": [8, 4]}
    network = Network(PYRAMID_ARCHITECTURE | {"head": config}, builder)
    assert builder.arguments == ([24, 16], config)
    feature_maps = network(torch.rand(2, 3, 16, 24))
    assert [tensor.shape[1:] for tensor in feature_maps] == [(24, 2, 3), (16, 4, 6)]


def test_network_rejects_a_stride_that_the_backbone_lacks():
    with pytest.raises(EdgenasError, match="stride 32"):
        Network(PYRAMID_ARCHITECTURE | {"head": {"strides": [32]}}, ConfiguredHeadBuilder())


def test_network_weights_depend_only_on_the_seed():
    first, second, third = (
        build_classifier(SMALL_ARCHITECTURE, 2, seed).dump_weights() for seed in (1, 1, 2)
    )
    assert first == second != third


def test_load_backbone_weights_leaves_the_head_unchanged():
    source, network = (
        build_classifier(SMALL_ARCHITECTURE, 5, 1),
        build_classifier(SMALL_ARCHITECTURE, 2),
    )
    head_weight = network.head[-1].weight.clone()
    network.load_backbone_weights(source.dump_weights())
    torch.testing.assert_close(network.features.state_dict(), source.features.state_dict())
    assert torch.equal(network.head[-1].weight, head_weight)


def test_load_backbone_weights_rejects_missing_tensors():
    shallow = build_classifier(SMALL_ARCHITECTURE | {"stages": SMALL_ARCHITECTURE["stages"][:1]}, 2)
    with pytest.raises(EdgenasError, match=r"lack \d+ of the backbone's"):
        build_classifier(SMALL_ARCHITECTURE, 2).load_backbone_weights(shallow.dump_weights())
