import pytest
import torch
from torch.nn import functional

from edgenas import EdgenasError
from edgenas.spaces.pretrained import inheritance
from edgenas.spaces.pretrained.backbones import load_backbone, plan_backbone
from edgenas.spaces.pretrained.inheritance import inherit_backbone_weights
from edgenas.spaces.pretrained.subnet import SectionConfig, SubnetBuilder, SubnetConfig
from tests.support.networks import save_random_backbone

IMAGES = torch.randn(16, 3, 65, 65, generator=torch.Generator().manual_seed(0))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["resnet18", "mobilenetv4_conv_small"])
def test_pruning_duplicate_channels_preserves_the_output(name, tmp_path, monkeypatch):
    backbone = save_random_backbone(name, tmp_path)[1]
    full_network, builder = (
        load_backbone(backbone).features,
        SubnetBuilder(plan_backbone(backbone), 8),
    )
    for block in full_network.blocks:
        for layer in block.body[slice(*block.plan.find_prunable_span() or (0, 0))]:
            for tensor in (value for value in layer.state_dict().values() if value.ndim):
                tensor[1::2] = tensor[::2]
    config = builder.canonicalize(SubnetConfig(1, sections=(SectionConfig(0.5),) * 4))
    subnet = builder.create_spec(config, (65, 65)).build()
    monkeypatch.setattr(inheritance, "_RIDGE", 1e-5)
    inherit_backbone_weights(subnet, full_network, IMAGES[:14].split(7))
    assert any(a.plan != b.plan for a, b in zip(subnet.blocks, full_network.blocks, strict=False))
    with torch.no_grad():
        expected = torch.nn.Sequential(*full_network.blocks[: len(subnet.blocks)])(IMAGES[14:])
        assert (subnet(IMAGES[14:]) - expected).norm() < 0.01 * expected.norm()


@pytest.mark.slow
def test_refitting_compensates_for_removed_gates_in_hub_weights():
    name = "mobilenetv3_small_100"
    try:
        full_network, builder = load_backbone(name).features, SubnetBuilder(plan_backbone(name), 8)
    except EdgenasError as error:
        assert "could not be downloaded" in str(error)
        pytest.skip("needs the model hub")
    images = functional.interpolate(IMAGES[..., :12, :12], 128, mode="bicubic")
    subnet = builder.create_spec(
        SubnetConfig(sections=(SectionConfig(has_gates=False),) * 4), (128, 128)
    ).build()
    inherit_backbone_weights(subnet, full_network, [images[:12]])
    with torch.no_grad():
        assert torch.cosine_similarity(subnet(images[12:]), full_network(images[12:])).min() > 0.8
