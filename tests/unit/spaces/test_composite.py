import json
import math

import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from edgenas.spaces.composite import CompositeSpace
from edgenas.spaces.darts.layout import OPS, Layout, MixedPlan
from edgenas.spaces.darts.space import DartsSpace
from edgenas.spaces.edge.space import EdgeSpace
from edgenas.spaces.pretrained.backbones import plan_backbone
from edgenas.spaces.pretrained.space import PretrainedSpace
from edgenas.spaces.registry import parse_architecture
from tests.support.head_space import PyramidHead, PyramidHeadSpace
from tests.support.networks import (
    EVERY_OP,
)
from tests.support.spaces import (
    assert_meets_requirements,
    list_test_genotypes,
)

HEAD_SPACE = PyramidHeadSpace()
INPUT_SIZES = [(40, 56), (65, 97)]


class FixedHeadSpace:
    """A head without genes, config or workload."""

    genes = work_families = ()

    def get_smallest_genotype(self):
        return ()

    get_default_genotype = get_smallest_genotype

    def sample_genotype(self, rng):
        return ()

    def get_config(self, genotype):
        return {}

    def compute_descriptors(self, genotype):
        return ()

    def estimate_workload(self, config, backbone_spec):
        return ()


@pytest.fixture(scope="module", params=["edge", "timm"])
def space(request):
    if request.param == "edge":
        return CompositeSpace(EdgeSpace(INPUT_SIZES, 8, HEAD_SPACE.requirements), HEAD_SPACE)
    backbones = [plan_backbone(name) for name in ("test_resnet", "mobilenetv3_small_050")]
    backbone_space = PretrainedSpace(backbones, INPUT_SIZES, 8, HEAD_SPACE.requirements)
    return CompositeSpace(backbone_space, HEAD_SPACE)


def test_composite_space_concatenates_the_backbone_and_the_head(space):
    backbone_space = space.backbone_space
    assert space.genes == [*backbone_space.genes, *HEAD_SPACE.genes]
    for genotype in list_test_genotypes(space, 15):
        spec = assert_meets_requirements(space, genotype, HEAD_SPACE.requirements)
        backbone, head = genotype[:-2], genotype[-2:]
        architecture, config = space.get_architecture(genotype), HEAD_SPACE.get_config(head)
        assert architecture == backbone_space.get_architecture(backbone) | {"head": config}
        assert architecture == json.loads(json.dumps(architecture))
        assert spec == space.create_spec(genotype)
        descriptors = (
            *backbone_space.compute_descriptors(backbone),
            *HEAD_SPACE.compute_descriptors(head),
        )
        assert space.compute_descriptors(genotype) == descriptors
        assert space.get_depth(genotype) == backbone_space.get_depth(backbone)
        workload = [
            *backbone_space.get_workload(backbone),
            *HEAD_SPACE.estimate_workload(config, spec),
        ]
        assert space.get_workload(genotype) == space.estimate_workload(architecture) == workload
        assert len(workload) == len(space.work_families)


def test_head_workload_matches_the_built_head(space):
    is_head_macs = np.equal(space.work_families, "macs")
    is_head_macs[: len(space.backbone_space.work_families)] = False
    for genotype in list_test_genotypes(space, 4):
        architecture = space.get_architecture(genotype)
        spec = parse_architecture(architecture)
        features = spec.build().eval()
        head = PyramidHead(features, architecture["head"])
        with torch.no_grad():
            feature_maps = features.compute_stage_outputs(torch.zeros(1, 3, *spec.input_size))
            with FlopCounterMode(display=False) as counter:
                output = head(feature_maps)
        assert output.shape[2:] == tuple(math.ceil(side / 8) for side in spec.input_size)
        assert np.dot(space.get_workload(genotype), is_head_macs) == counter.get_total_flops() // 2


def test_predefined_genotypes_have_the_smallest_or_the_default_head(space):
    backbone_space = space.backbone_space
    assert space.list_smallest_genotypes() == [
        (*genotype, 0, 0) for genotype in backbone_space.list_smallest_genotypes()
    ]
    assert space.list_seed_genotypes() + space.list_baseline_genotypes() == [
        [(*genotype, 1, 0) for genotype in series]
        for series in backbone_space.list_seed_genotypes()
        + backbone_space.list_baseline_genotypes()
    ]


def test_estimate_workload_rejects_other_heads_and_backbones(space):
    architecture = space.get_architecture(space.list_smallest_genotypes()[0])
    head = architecture.pop("head")
    assert space.estimate_workload(architecture) is None
    assert space.estimate_workload(architecture | {"head": {"anchors": 3}}) is None
    assert space.estimate_workload(architecture | {"head": head | {"strides": [64]}}) is None
    assert space.estimate_workload(EVERY_OP | {"head": head}) is None
    assert space.backbone_space.estimate_workload(architecture | {"head": head}) is None


def test_a_fixed_head_leaves_the_backbone_space_unchanged():
    backbone_space = EdgeSpace(INPUT_SIZES, 8)
    space = CompositeSpace(backbone_space, FixedHeadSpace())
    genotypes = list_test_genotypes(space, 10)
    assert genotypes == list_test_genotypes(backbone_space, 10)
    for genotype in genotypes:
        architecture = space.get_architecture(genotype)
        assert architecture == backbone_space.get_architecture(genotype)
        assert space.compute_descriptors(genotype) == backbone_space.compute_descriptors(genotype)
        workload = backbone_space.get_workload(genotype)
        assert space.get_workload(genotype) == space.estimate_workload(architecture) == workload


def test_head_genes_extend_supernet_probabilities_uniformly():
    live = np.ones((1, 2, len(OPS)), bool)
    cell = MixedPlan(id=0, reduces=True, table=0)
    layout = Layout(input_size=(8, 8), channels=4, nodes=1, cells=(cell,), live=live.tolist())
    space = CompositeSpace(DartsSpace(layout, np.zeros(live.shape)), PyramidHeadSpace((1, 2)))
    assert [len(values) for values in space.value_probabilities] == [
        gene.size for gene in space.genes
    ]
    assert space.value_probabilities[-1].tolist() == [0.5, 0.5]
    genotype = space.list_smallest_genotypes()[0]
    assert space.get_workload(genotype) == space.estimate_workload(space.get_architecture(genotype))


def test_composite_space_rejects_duplicate_gene_names(space):
    with pytest.raises(ValueError, match=r"head\.width"):
        CompositeSpace(space, HEAD_SPACE)
