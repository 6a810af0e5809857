"""Small networks that cover every block type."""

from typing import get_args

import pytest
import safetensors.torch
import torch

from edgenas.spaces.darts.cells import Op
from edgenas.spaces.edge.blocks import BlockKind
from edgenas.tasks.classification.spec import ClassificationSpec
from edgenas.tasks.classification.task import ClassificationTask

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]
BLOCKS = (*get_args(BlockKind), "darts", "timm")
# Every op on an edge from a cell input, so that it runs with stride 1 and 2; and one from a node.
_EDGES = [[op, index % 2] for index, op in enumerate(get_args(Op))] + [["sep_conv_3x3", 2]]
_CELLS = [{"edges": _EDGES, "concat": [3, 4, 5, 6], "reduces": flag} for flag in (True, False)]
EVERY_OP = {"space": "darts", "input_size": [13, 21], "channels": 8, "cells": _CELLS}
_CONV = {"kind": "conv", "width": 16}
_STRIDED = _CONV | {"kernel": 3, "stride": 2}


def _create_inverted_block(activation, gate):
    expansion = _CONV | {"width": 32, "activation": activation}
    squeeze = {"kind": "gate", "squeezed": 8, "activation": activation, "gate": gate}
    return {
        "body": [expansion, expansion | {"kernel": 5, "groups": 32}, squeeze, _CONV],
        "shortcut": [],
    }


# Every kind of layer that a pretrained backbone can have.
_TIMM_BLOCKS = [
    {"body": [_STRIDED | {"activation": "relu6"}, {"kind": "max"}]},
    _create_inverted_block("hardswish", "hardsigmoid"),
    _create_inverted_block("silu", "sigmoid"),
    {
        "body": [_STRIDED | {"groups": 2}],
        "shortcut": [{"kind": "average"}, _CONV],
        "activation": "relu",
    },
    {"body": [_STRIDED], "shortcut": [_CONV | {"stride": 2}]},
    {"body": [{"kind": "global"}, _CONV | {"norm_eps": None, "activation": "hardswish"}]},
]
EVERY_LAYER = {
    "space": "timm",
    "backbone": "none",
    "input_size": [27, 43],
    "stages": [[block | {"origin": index}] for index, block in enumerate(_TIMM_BLOCKS)],
}


def build_classifier(architecture, class_count, seed=0):
    """Return a classification Network with random weights."""
    task = ClassificationTask(ClassificationSpec(class_count=class_count))
    return task.build_model(architecture, seed)


def build_test_network(block):
    """Return a classifier with `block` under each kind of downsampling, for an odd input size."""
    if block in ("darts", "timm"):
        return build_classifier(EVERY_OP if block == "darts" else EVERY_LAYER, 5)
    stage_settings = [("none", 16, 3), ("stride", 32, 5), ("pool", 32, 3)]
    stages = [
        {"block": block, "depth": 2, "downsample": downsample, "width": width, "kernel": kernel}
        for downsample, width, kernel in stage_settings
    ]
    architecture = {"input_size": [13, 21], "stem": {"width": 16}, "stages": stages}
    return build_classifier(architecture, 5)


def randomize_batch_norm(network):
    """Give batch norm non-default statistics and scales, and return `network` in eval mode."""
    generator = torch.Generator().manual_seed(0)
    for name, tensor in network.state_dict().items():
        if tensor.ndim == 1 and not name.startswith("head"):
            tensor.uniform_(0.5, 1.5, generator=generator)
    return network.eval()


def save_random_backbone(name, directory):
    """Save a timm model with random weights and fitted statistics.

    Returns the model, and its NAME=PATH for --space timm.
    """
    import timm

    torch.manual_seed(0)
    model = timm.create_model(
        name, num_classes=7, **{"zero_init_last": False} if "resnet" in name else {}
    )
    for module in model.modules():
        module.momentum = None
    with torch.no_grad():
        model(torch.randn(16, 3, 65, 65))
    safetensors.torch.save_file(model.state_dict(), directory / f"{name}.safetensors")
    return model.eval(), f"{name}={directory / name}.safetensors"
