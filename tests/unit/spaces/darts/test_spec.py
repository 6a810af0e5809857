import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from edgenas.onnx_graph.analysis import count_macs_by_node, summarize_stages
from edgenas.onnx_graph.conversion import convert_image_model
from edgenas.spaces.registry import parse_architecture
from edgenas.tasks.classification.training import create_workload
from tests.support.networks import build_classifier, randomize_batch_norm
from tests.support.spaces import (
    AMOEBANET,
    DARTS_V2_PATH,
    NASNET,
    PDARTS,
    assert_feature_maps_match_module,
    assert_onnx_matches_torch,
    generate_wirings,
    read_genotype_text,
)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("text", "side", "classes", "params", "macs"),
    [
        (DARTS_V2_PATH.read_text(), 32, 10, 3_349_342, 528_359_040),
        (DARTS_V2_PATH.read_text(), 224, 1000, 4_718_752, 529_911_552),
        (PDARTS, 32, 10, 3_433_798, 532_174_464),
    ],
    ids=["DARTS on CIFAR-10", "DARTS on ImageNet", "P-DARTS"],
)
def test_published_networks_have_their_exact_parameter_and_mac_counts(
    tmp_path, text, side, classes, params, macs
):
    network = build_classifier(read_genotype_text(tmp_path, text, (side, side)), classes)
    model = convert_image_model(network, network.input_size)
    assert (network.count_params(), sum(count_macs_by_node(model).values())) == (params, macs)
    names = [stage.name for stage in summarize_stages(model)]
    assert names == ["stem", "stage1", "stage2", "stage3", "head"]


@pytest.mark.slow
@settings(max_examples=15)
@given(
    st.lists(st.tuples(generate_wirings(), st.booleans()), min_size=1, max_size=3),
    st.sampled_from([("cifar", 5, 6), ("cifar", 8, 11), ("imagenet", 33, 48)]),
)
def test_onnx_output_and_feature_shapes_match_torch(cells, shape):
    plans = [wiring | {"reduces": reduces} for wiring, reduces in cells]
    architecture = {
        "space": "darts",
        "stem": shape[0],
        "input_size": shape[1:],
        "channels": 5,
        "cells": plans,
    }
    network = randomize_batch_norm(build_classifier(architecture, 3)).train()
    assert_onnx_matches_torch(network)
    assert network.training

    features = network.features(torch.rand(2, 3, 64, 64))
    side = 64 // network.features.strides[-1]
    assert features.shape[1:] == (network.features.channels[-1], side, side)
    assert_feature_maps_match_module(parse_architecture(architecture))


@pytest.mark.parametrize("text", [NASNET, AMOEBANET], ids=["NASNet", "AmoebaNet"])
def test_published_five_node_cells_have_gradients_for_every_weight(tmp_path, text):
    network = build_classifier(read_genotype_text(tmp_path, text, (9, 12), 4, 4), 3)
    workload = create_workload(network)
    workload.loss_fn(*workload.sample).backward()
    assert all(weight.grad is not None for weight in network.parameters())
    assert (
        network.count_params()
        < parse_architecture(read_genotype_text(tmp_path, text, (9, 12), 4, 4)).count_weights()
    )
