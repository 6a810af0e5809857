import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from edgenas import EdgenasError
from edgenas.spaces.pretrained.backbones import plan_backbone
from edgenas.spaces.pretrained.costs import compute_costs
from edgenas.spaces.pretrained.space import PretrainedSpace
from edgenas.spaces.registry import parse_architecture
from edgenas.spaces.requirements import BackboneRequirements
from tests.support.spaces import (
    assert_feature_maps_match_module,
    assert_meets_requirements,
    list_test_genotypes,
)

INPUT_SIZES = [(32, 48), (48, 64)]


@pytest.fixture(scope="module")
def backbones():
    names = (
        "test_resnet",
        "mobilenetv3_small_050",
        "mobilenetv4_conv_small_050",
        "test_efficientnet",
    )
    return [plan_backbone(name) for name in names]


@pytest.fixture(scope="module")
def space(backbones):
    return PretrainedSpace(backbones, INPUT_SIZES, 8)


@pytest.mark.slow
@given(st.data())
def test_any_genotype_has_a_canonical_form_and_exact_macs(space, data):
    genotype = tuple(data.draw(st.integers(0, gene.size - 1)) for gene in space.genes)
    canonical = space.canonicalize(genotype)
    assert space.canonicalize(canonical) == canonical
    architecture = space.get_architecture(genotype)
    assert architecture == space.get_architecture(canonical) == json.loads(json.dumps(architecture))
    assert space.estimate_workload(architecture) == space.get_workload(genotype)
    assert len(space.get_workload(genotype)) == len(space.work_families)
    spec, macs = parse_architecture(architecture), []
    features = spec.build().eval()
    for conv in features.modules():
        if isinstance(conv, torch.nn.Conv2d):
            conv.register_forward_hook(lambda c, _, y: macs.append(y.numel() * c.weight[0].numel()))
    with torch.no_grad():
        assert features(torch.zeros(1, 3, *spec.input_size)).shape[1] == features.channels[-1]
    assert compute_costs(spec, 8).macs == sum(macs)


def test_distinct_genotypes_give_distinct_networks(space):
    rng = np.random.default_rng(0)
    genotypes = {space.sample_genotype(rng) for _ in range(200)}
    networks = {
        json.dumps(space.get_architecture(genotype) | {"changes": ""}) for genotype in genotypes
    }
    assert len(networks) == len(genotypes) > 150


@pytest.mark.parametrize("strides", [(8, 16, 32), (4, 8), (16,), ()])
def test_every_genotype_meets_the_requirements(backbones, strides):
    requirements = BackboneRequirements(strides, aligned=True)
    space = PretrainedSpace(backbones, [(65, 97)], 8, requirements)
    genotypes = list_test_genotypes(space, 20)
    specs = [assert_meets_requirements(space, genotype, requirements) for genotype in genotypes]
    for spec in specs[::13]:
        assert_feature_maps_match_module(spec)
    assert all(spec.as_backbone() == spec for spec in specs)
    if strides in ((8, 16, 32), (16,)):  # `cut` can remove every stage beyond these
        assert {spec.list_feature_maps()[-1].stride for spec in specs} == {max(strides)}


def test_a_backbone_without_a_required_stride_is_rejected(backbones):
    with pytest.raises(EdgenasError, match=r"test_resnet has no .* stride 2 .*4, 8, 16, 32"):
        PretrainedSpace(backbones, INPUT_SIZES, 8, BackboneRequirements((2, 8)))
