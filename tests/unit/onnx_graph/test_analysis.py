from collections import OrderedDict

import pytest
from torch import nn
from torch.nn import functional

from edgenas.onnx_graph.analysis import count_macs_by_node, count_stored_weights, summarize_stages
from tests.support.onnx_graphs import FunctionModule, convert_operation


def create_sequential(**modules):
    return nn.Sequential(OrderedDict(modules))


def create_conv_block():
    return nn.Sequential(nn.Conv2d(4, 4, 1))


@pytest.mark.parametrize("prefix", ["", "encoder", "model.trunk"])
def test_summarize_stages_splits_features_and_later_top_level_modules(prefix):
    features = create_sequential(stem=create_conv_block(), stage1=create_conv_block())
    modules = {"normalize": nn.BatchNorm2d(4), "features": features}
    if prefix:
        modules["pool"] = nn.MaxPool2d(1)  # beside the features, so not a top-level module
        for name in reversed(prefix.split(".")):
            modules = {name: create_sequential(**modules)}
    modules["neck"] = nn.Sequential(nn.Upsample(scale_factor=2), nn.ConvTranspose2d(4, 4, 1))
    modules["head"] = create_sequential(features=create_conv_block())
    modules["output"] = nn.Conv2d(4, 2, 1)

    def run_modules(x, *layers):
        for layer in layers:
            x = layer(x)
        return functional.interpolate(x + x, scale_factor=2)

    model = convert_operation(FunctionModule(run_modules, **modules), shape=(1, 4, 6, 5))
    stages = summarize_stages(model)
    assert [(stage.name, list(stage.output_shape), stage.macs) for stage in stages] == [
        ("stem", [4, 6, 5], 480),
        ("stage1", [4, 6, 5], 480),
        ("neck", [4, 12, 10], 1920),
        ("head", [4, 12, 10], 1920),
        ("output", [2, 24, 20], 960),
    ]
    assert stages[2].layers == "resize, transposed conv"


def test_counts_cover_transposed_conv_and_exclude_resize_scales():
    layers = nn.Sequential(nn.ConvTranspose2d(4, 3, 2, 2), nn.Upsample(scale_factor=2))
    model = convert_operation(layers, shape=(1, 4, 6, 5))
    assert count_macs_by_node(model) == {"layer.0": 4 * 6 * 5 * 3 * 2 * 2}
    assert count_stored_weights(model) == sum(weight.numel() for weight in layers.parameters())
