"""Converts a timm model and its weights to the layers of this package.

In the supported families, modules run in definition order, so one traversal serves all of them.
A comparison with timm's output detects any model that runs in another order.
"""

from collections.abc import Iterator
from typing import Any

import torch
from timm.layers import Conv2dSame, SelectAdaptivePool2d
from torch import nn

from edgenas.spaces.base import FeatureExtractor
from edgenas.spaces.pretrained.layers import ACTIVATIONS, BlockPlan, Conv, Gate, Layer, Pool
from edgenas.spaces.pretrained.spec import PretrainedSpec

_SUPPORTED_CLASS_NAMES = ("ResNet", "MobileNetV3", "EfficientNet")
_SHORTCUT_NAMES = ("downsample", "shortcut")
_GATE_CLASS_NAMES = ("SqueezeExcite", "SEModule")
_ACTIVATION_NAMES = {kind.__name__.lower(): name for name, kind in ACTIVATIONS.items()}
# On a side of 2^n + 1, TensorFlow's "same" padding equals symmetric padding.
_VERIFICATION_SIDE = 65


class UnsupportedModelError(Exception):
    """A timm model cannot be converted. The message is a clause that gives the reason."""


def plan_model(model: nn.Module, backbone: str) -> tuple[PretrainedSpec, list[nn.Module]]:
    """Return the spec of a model without a classifier, and the modules that have weights.

    The spec's last stage is the model's head, which may be empty.
    """
    if type(model).__name__ not in _SUPPORTED_CLASS_NAMES:
        raise UnsupportedModelError(f"the model is a {type(model).__name__}")
    stages: list[tuple[BlockPlan, ...]] = []
    sources: list[nn.Module] = []
    try:
        for stage in _list_stages(model):
            blocks = enumerate(stage, sum(map(len, stages)))
            stages.append(tuple(_plan_block(block, origin, sources) for origin, block in blocks))
        size = (_VERIFICATION_SIDE, _VERIFICATION_SIDE)
        return PretrainedSpec(backbone=backbone, input_size=size, stages=tuple(stages)), sources
    except (ValueError, IndexError) as error:
        raise UnsupportedModelError("the model has an unsupported layer structure") from error


@torch.no_grad()
def convert_model(model: nn.Module, backbone: str) -> FeatureExtractor:
    """Return a frozen feature extractor with the weights of `model`, verified against it."""
    spec, sources = plan_model(model.eval(), backbone)
    features = spec.build().eval().requires_grad_(False)
    targets = [
        module for module in features.modules() if isinstance(module, nn.Conv2d | nn.BatchNorm2d)
    ]
    images = torch.randn(2, 3, *spec.input_size, generator=torch.Generator().manual_seed(0))
    try:
        for source, target in zip(sources, targets, strict=True):
            target.load_state_dict(source.state_dict())
        expected = model(images)
        difference = (features(images).mean(dim=(2, 3)) - expected).norm()
    except (RuntimeError, ValueError) as error:
        raise UnsupportedModelError("the model has an unsupported layer structure") from error
    if not difference <= 1e-3 * expected.norm():
        raise UnsupportedModelError("the converted model's output differs from timm's")
    return features


def _list_stages(model: nn.Module) -> list[list[nn.Module]]:
    """Return the blocks of the stem, of every stage, and of the head."""
    stem: list[nn.Module] = []
    stages: list[list[nn.Module]] = []
    trailing: list[nn.Module] = []
    for name, child in model.named_children():
        if name == "blocks" or name.startswith("layer"):
            containers = child.children() if name == "blocks" else [child]
            stages += [list(container.children()) for container in containers]
        else:
            (trailing if stages else stem).append(child)
    # A plain convolution that widens the last features belongs to the head.
    head = stages.pop() if type(stages[-1][0]).__name__ == "ConvBnAct" else []
    if any(isinstance(module, nn.Conv2d) for module in trailing):
        while isinstance(trailing[-1], nn.Identity | nn.Flatten | SelectAdaptivePool2d):
            trailing.pop()
        head.append(nn.Sequential(*trailing))
    return [[nn.Sequential(*stem)], *stages, head]


def _plan_block(block: nn.Module, origin: int, sources: list[nn.Module]) -> BlockPlan:
    """Return the plan, and append the modules with weights to `sources` in `Block`'s order."""
    children = dict(block.named_children())
    branches = [children.pop(name) for name in _SHORTCUT_NAMES if name in children]
    leaves = [leaf for child in children.values() for leaf in _iterate_leaves(child)]
    is_resnet = hasattr(block, "downsample")
    activation = _get_activation_name(leaves.pop()) if is_resnet else None
    body = _plan_layers(leaves, sources)
    shortcut = _plan_layers(
        [leaf for module in branches for leaf in _iterate_leaves(module)], sources
    )
    has_shortcut = is_resnet or getattr(block, "has_skip", False)
    return BlockPlan(
        origin=origin, body=body, shortcut=shortcut if has_shortcut else None, activation=activation
    )


def _iterate_leaves(module: nn.Module) -> Iterator[nn.Module]:
    if isinstance(module, nn.Identity | nn.Dropout | nn.Flatten):
        return
    is_atomic = type(module).__name__ in _GATE_CLASS_NAMES or isinstance(
        module, SelectAdaptivePool2d
    )
    is_norm, children = isinstance(module, nn.BatchNorm2d), list(module.children())
    if is_atomic or is_norm or not children:
        yield module
    if not is_atomic:  # timm's batch norm contains its activation
        for child in children:
            yield from _iterate_leaves(child)


def _plan_layers(leaves: list[nn.Module], sources: list[nn.Module]) -> tuple[Layer, ...]:
    layers: list[Layer] = []

    def update_last_layer(**fields: Any) -> None:
        layers[-1] = layers[-1].model_copy(update=fields)

    for leaf in leaves:
        if type(leaf) in (nn.Conv2d, Conv2dSame):
            assert isinstance(leaf, nn.Conv2d)
            shape: dict[str, Any] = {"kernel": leaf.kernel_size[0], "stride": leaf.stride[0]}
            layers.append(Conv(width=leaf.out_channels, groups=leaf.groups, norm_eps=None, **shape))
            sources.append(leaf)
        elif isinstance(leaf, nn.BatchNorm2d):
            update_last_layer(norm_eps=leaf.eps)
            sources.append(leaf)
        elif type(leaf).__name__ in _GATE_CLASS_NAMES:
            parts = (part for child in leaf.children() for part in _iterate_leaves(child))
            squeeze, act, excite, gate = parts
            assert isinstance(squeeze, nn.Conv2d)
            width = squeeze.out_channels
            layers.append(
                Gate(
                    squeezed=width,
                    activation=_get_activation_name(act),
                    gate=_get_activation_name(gate),
                )
            )
            sources += [squeeze, excite]
        elif isinstance(leaf, nn.MaxPool2d | nn.AvgPool2d):
            layers.append(Pool(kind="max" if isinstance(leaf, nn.MaxPool2d) else "average"))
        elif isinstance(leaf, SelectAdaptivePool2d):
            layers.append(Pool(kind="global"))
        else:
            update_last_layer(activation=_get_activation_name(leaf))
    return tuple(layers)


def _get_activation_name(module: nn.Module) -> Any:
    name = type(module).__name__
    if name.lower() not in _ACTIVATION_NAMES:
        raise UnsupportedModelError(f"the model has a {name} layer")
    return _ACTIVATION_NAMES[name.lower()]
