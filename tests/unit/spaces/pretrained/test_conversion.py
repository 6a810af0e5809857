import numpy as np
import onnxruntime
import pytest
import torch

from edgenas.onnx_graph.conversion import convert_image_model
from edgenas.spaces.pretrained.backbones import load_backbone, plan_backbone
from edgenas.spaces.pretrained.inheritance import inherit_backbone_weights
from edgenas.spaces.pretrained.space import PretrainedSpace
from tests.support.networks import build_classifier, save_random_backbone

MODEL_NAMES = [
    "resnet18", "resnet10t", "test_resnet", "mobilenetv3_small_100", "mobilenetv4_conv_small",
    "efficientnet_b0", "tf_efficientnet_lite0", "test_efficientnet",
]  # fmt: skip
IMAGES = torch.randn(16, 3, 65, 65, generator=torch.Generator().manual_seed(0))


@pytest.mark.slow
@pytest.mark.parametrize("name", MODEL_NAMES)
def test_unmodified_backbone_onnx_output_matches_timm(name, tmp_path):
    model, backbone = save_random_backbone(name, tmp_path)
    space = PretrainedSpace([plan_backbone(backbone)], [(65, 65)], 8)
    network = build_classifier(space.get_architecture(space.list_baseline_genotypes()[0][0]), 7)
    inherit_backbone_weights(network.features, load_backbone(backbone).features, [IMAGES])
    network.head[-1].load_state_dict(model.get_classifier().state_dict())
    session = onnxruntime.InferenceSession(
        convert_image_model(network, (65, 65)).SerializeToString()
    )
    with torch.no_grad():
        expected = model(network.normalise(IMAGES[:1] / 4 + 0.5))
    (logits,) = session.run(None, {"input": IMAGES[:1].numpy() / 4 + 0.5})
    np.testing.assert_allclose(logits, expected, atol=2e-3 * expected.abs().max())
    assert network.count_params() == sum(weight.numel() for weight in model.parameters())
