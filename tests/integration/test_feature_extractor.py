"""`edgenas.feature_extractor`, which returns a network without its head."""

import copy
import json
import shutil

import numpy as np
import onnxruntime
import pytest
import safetensors.torch
import torch

import edgenas
from edgenas.runs.directory import RunDirectory
from edgenas.spaces.backbone import Backbone
from tests.support.networks import EVERY_LAYER, EVERY_OP, build_classifier

STAGES = [{"width": 16, "downsample": "pool"}, {"width": 24, "downsample": "stride"}]
EDGE = {"stem": {"width": 8}, "stages": STAGES}


@pytest.mark.slow
def test_feature_extractor_with_a_linear_head_matches_the_exported_logits(finished_run, tmp_path):
    run = shutil.copytree(finished_run, tmp_path / "run")
    backbone = edgenas.feature_extractor(run)
    images = torch.rand(1, 3, *backbone.input_size)
    weights = safetensors.torch.load(RunDirectory(run).read_tensors(finished_run.winner.weights))
    pooled = backbone(images).mean(dim=(2, 3))
    logits = torch.nn.functional.linear(pooled, weights["head.2.weight"], weights["head.2.bias"])
    session = onnxruntime.InferenceSession(edgenas.export(run, quiet=True).path / "model.onnx")
    (expected,) = session.run(None, {"input": images.numpy()})
    np.testing.assert_allclose(logits.detach(), expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("architecture", [EDGE, EVERY_OP, EVERY_LAYER])
def test_feature_maps_match_channels_and_strides_and_give_gradients(architecture):
    backbone, images = copy.deepcopy(Backbone(architecture)), torch.rand(2, 3, 64, 128)
    maps = backbone.feature_maps(images)
    sizes = zip(backbone.channels, backbone.strides, strict=True)
    assert [feature_map.shape[1:] for feature_map in maps] == [
        (channels, 64 // stride, 128 // stride) for channels, stride in sizes
    ]
    torch.testing.assert_close(backbone(images), maps[-1])
    maps[-1].sum().backward()
    assert all(weight.grad is not None for weight in backbone.parameters() if weight.requires_grad)
    full_network = build_classifier(architecture, 2)
    assert backbone.state_dict().keys() < full_network.state_dict().keys()


def test_feature_extractor_applies_size_options_to_a_genotype_file():
    backbone = edgenas.feature_extractor("examples/darts_v2.txt", cells=5, channels=8)
    assert (backbone.channels, backbone.strides) == ([24, 32, 64, 128], [1, 1, 2, 4])


@pytest.mark.slow
def test_feature_extractor_rejects_invalid_arguments(finished_run, tmp_path):
    (tmp_path / "subnet.json").write_text(json.dumps(EVERY_LAYER))
    for source, options, message in [
        (tmp_path / "subnet.json", {}, "Pass its run"),
        ("examples/resnet8.json", {"candidate": 1}, "Only a run has candidates"),
        (finished_run, {"cells": 5}, "not a run"),
        (finished_run, {"candidate": 99}, "no candidate 99"),
    ]:
        with pytest.raises(edgenas.EdgenasError, match=message):
            edgenas.feature_extractor(source, **options)
