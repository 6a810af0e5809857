import json
import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from edgenas import EdgenasError
from edgenas.onnx_graph.analysis import summarize_stages
from edgenas.spaces.edge.space import EdgeSpace
from edgenas.spaces.registry import parse_architecture
from edgenas.spaces.requirements import BackboneRequirements
from tests.support.networks import (
    build_classifier,
    randomize_batch_norm,
)
from tests.support.spaces import (
    assert_feature_maps_match_module,
    assert_meets_requirements,
    assert_onnx_matches_torch,
    generate_genotypes,
    list_test_genotypes,
)

SPACE = EdgeSpace([(16, 16), (24, 24), (32, 32)], 8)
ODD_SPACE = EdgeSpace([(5, 9), (13, 21)], 16)
CLASS_COUNT = 10


@pytest.mark.slow
@given(generate_genotypes(ODD_SPACE))
def test_onnx_output_and_mac_descriptor_match_torch(genotype):
    network = randomize_batch_norm(
        build_classifier(ODD_SPACE.get_architecture(genotype), CLASS_COUNT)
    )
    model = assert_onnx_matches_torch(network)
    macs_by_stage = {stage.name: stage.macs for stage in summarize_stages(model)}
    backbone_macs = sum(macs_by_stage.values()) - macs_by_stage["head"]
    assert math.exp(ODD_SPACE.compute_descriptors(genotype)[0]) == pytest.approx(backbone_macs)
    assert_feature_maps_match_module(ODD_SPACE.create_spec(genotype))


@pytest.mark.slow
@given(generate_genotypes(ODD_SPACE))
def test_training_mode_computes_the_same_function_as_eval_mode(genotype):
    network = randomize_batch_norm(
        build_classifier(ODD_SPACE.get_architecture(genotype), CLASS_COUNT)
    )
    images = torch.rand(1, 3, *network.input_size)
    expected = network(images)
    for module in network.modules():
        module.training = not isinstance(module, torch.nn.BatchNorm2d)
    torch.testing.assert_close(network(images), expected)


@pytest.mark.slow
@given(
    st.one_of(generate_genotypes(space).map(space.get_architecture) for space in (SPACE, ODD_SPACE))
)
def test_every_input_pixel_affects_the_output(architecture):
    network = build_classifier(architecture, CLASS_COUNT).eval()
    # With positive weights and no max pooling, every path from a pixel carries a gradient.
    for module in network.modules():
        if isinstance(module, torch.nn.Conv2d):
            torch.nn.init.constant_(module.weight, 1 / module.weight[0].numel())
        elif isinstance(module, torch.nn.MaxPool2d):
            module.forward = torch.nn.AvgPool2d(2, ceil_mode=True).forward
    images = torch.ones(1, 3, *network.input_size, requires_grad=True)
    network.features(images).sum().backward()
    assert images.grad.all()


@given(generate_genotypes(SPACE))
def test_canonicalize_is_idempotent_and_stays_in_range(genotype):
    assert SPACE.canonicalize(genotype) == genotype
    assert all(0 <= value < gene.size for value, gene in zip(genotype, SPACE.genes, strict=True))


def test_distinct_canonical_genotypes_give_distinct_networks():
    rng = np.random.default_rng(0)
    genotypes = {
        SPACE.canonicalize((0, 1, 0, 0, 0, 0, 0, *SPACE.sample_genotype(rng)[7:]))
        for _ in range(500)
    }
    assert (
        len({json.dumps(SPACE.get_architecture(genotype)) for genotype in genotypes})
        == len(genotypes)
        > 5
    )


@pytest.mark.parametrize("multiple", [8, 16, 32])
def test_widths_are_multiples_of_width_multiple(multiple):
    space, rng = EdgeSpace([(64, 64), (224, 224)], multiple), np.random.default_rng(0)
    for _ in range(100):
        stages = parse_architecture(
            space.get_architecture(space.sample_genotype(rng))
        ).list_block_plans()
        convs = [conv for plans in stages for plan in plans for conv in plan.body]
        assert all(conv.channels_out % multiple == 0 for conv in convs)


@pytest.mark.parametrize(
    ("stem", "stages", "summary", "million_macs"),
    [
        (16, [(32, 2, 1), (64, 2, 1)], "16/2 32/2x2 64/2x2", 1.9),
        (24, [(32, 1, 0), (48, 1, 2), (64, 2, 2)], "24/2 32 P 48 P 64x2", 3.9),
        (32, [(48, 1, 0), (64, 2, 2), (96, 1, 2)], "32/2 48 P 64x2 P 96", 8.8),
    ],
)
def test_space_contains_reference_plain_networks(stem, stages, summary, million_macs):
    widths = [8, 16, 24, 32, 48, 64, 80, 96]
    genes = [2, 1, 0, widths.index(stem), 0, len(stages) - 1]
    for width, depth, downsample in stages:
        genes += [widths.index(width), depth - 1, downsample, 2, 0, 0]
    genotype = SPACE.canonicalize((*genes, *[0] * (len(SPACE.genes) - len(genes))))
    assert (
        parse_architecture(SPACE.get_architecture(genotype)).format_summary() == f"32x32: {summary}"
    )
    assert math.exp(SPACE.compute_descriptors(genotype)[0]) / 1e6 == pytest.approx(
        million_macs, abs=0.06
    )


@pytest.mark.parametrize(
    ("input_sizes", "requirements"),
    [
        ([(65, 97), (224, 224)], BackboneRequirements((8, 16, 32), aligned=True)),
        ([(33, 50), (64, 64)], BackboneRequirements((4, 8, 16, 32), aligned=True)),
        ([(13, 21), (32, 32)], BackboneRequirements((8, 16, 32), aligned=True)),
        ([(13, 21), (32, 32)], BackboneRequirements((32, 2))),
        ([(64, 96)], BackboneRequirements((4,))),
        ([(27, 43), (128, 128)], BackboneRequirements(aligned=True)),
    ],
)
def test_every_genotype_meets_the_requirements(input_sizes, requirements):
    space = EdgeSpace(input_sizes, 8, requirements)
    genotypes = list_test_genotypes(space, 100)
    assert len(set(genotypes)) > 190
    specs = [assert_meets_requirements(space, genotype, requirements) for genotype in genotypes]
    if strides := requirements.output_strides:
        assert {spec.list_feature_maps()[-1].stride for spec in specs} == {max(strides)}
    for spec in specs[::40]:
        assert_feature_maps_match_module(spec)


def test_smallest_genotypes_under_requirements_are_smaller_than_samples():
    space = EdgeSpace([(128, 128)], 8, BackboneRequirements((8, 16, 32), aligned=True))
    log_macs = {
        genotype: space.compute_descriptors(genotype)[0]
        for genotype in list_test_genotypes(space, 50)
    }
    assert min(log_macs, key=log_macs.get) in space.list_smallest_genotypes()


def test_a_network_with_a_stride_above_its_input_size_converts_to_onnx():
    space = EdgeSpace([(5, 9)], 8, BackboneRequirements((32,), aligned=True))
    for genotype in space.list_smallest_genotypes():
        assert_onnx_matches_torch(build_classifier(space.get_architecture(genotype), CLASS_COUNT))


@pytest.mark.parametrize("strides", [(1,), (8, 12), (256,), (2, 128), (0,)])
def test_unreachable_strides_are_rejected(strides):
    with pytest.raises(EdgenasError, match=r"no network with output strides .* from 2 to 128"):
        EdgeSpace([(224, 224)], 8, BackboneRequirements(strides))
