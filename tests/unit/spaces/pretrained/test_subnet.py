import pytest

from edgenas.spaces.pretrained.backbones import plan_backbone
from edgenas.spaces.pretrained.subnet import SectionConfig, SubnetBuilder, SubnetConfig


@pytest.mark.parametrize("multiple", [8, 32])
def test_pruned_widths_are_multiples_of_width_multiple(multiple):
    backbone = plan_backbone("mobilenetv3_large_100")
    builder = SubnetBuilder(backbone, multiple)
    subnet = builder.create_spec(
        builder.canonicalize(SubnetConfig(sections=(SectionConfig(0.625),) * 4)), (64, 64)
    )
    pairs = zip(subnet.iterate_block_inputs(), backbone.iterate_block_inputs(), strict=True)
    widths = [plan.body[0].width for (plan, _), (original, _) in pairs if plan != original]
    assert len(widths) == 14 and not any(width % multiple for width in widths)
