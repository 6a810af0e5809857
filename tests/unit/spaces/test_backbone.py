import pytest
import safetensors.torch
import torch

from edgenas import EdgenasError
from edgenas.spaces.backbone import Backbone
from tests.support.networks import randomize_batch_norm

EDGE = {"stem": {"width": 8}, "stages": [{"width": 16, "downsample": "stride"}, {"width": 24}]}


def serialize_weights(backbone, *prefixes):
    tensors = {
        prefix + key: tensor.clone()
        for prefix in prefixes
        for key, tensor in backbone.state_dict().items()
    }
    return safetensors.torch.save(tensors | {"decoder.normalise.mean": torch.zeros(3)})


@pytest.mark.parametrize("prefix", ["", "encoder.", "model.backbone."])
def test_load_weights_finds_the_backbone_under_any_prefix(prefix):
    source, target = randomize_batch_norm(Backbone(EDGE)), Backbone(EDGE)
    target.load_weights(serialize_weights(source, prefix))
    torch.testing.assert_close(target.state_dict(), source.state_dict())


@pytest.mark.parametrize(
    ("prefixes", "message"), [((), "no key prefix"), (("a.", "b."), r"2 key prefixes \(a., b.\)")]
)
def test_load_weights_rejects_a_missing_or_ambiguous_backbone(prefixes, message):
    backbone = Backbone(EDGE)
    with pytest.raises(EdgenasError, match=message):
        backbone.load_weights(serialize_weights(backbone, *prefixes))
