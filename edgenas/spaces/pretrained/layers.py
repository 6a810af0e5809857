"""The layer types that all supported backbones consist of, as plans and as modules."""

import math
from collections.abc import Iterator, Sequence
from typing import Annotated, Literal

from pydantic import Field
from torch import Tensor, nn

from edgenas.core.records import ImageSize, Record
from edgenas.spaces.base import StridedPointwise
from edgenas.spaces.depthwise import Depthwise
from edgenas.spaces.requirements import downsample_size

Activation = Literal["relu", "relu6", "hardswish", "silu", "sigmoid", "hardsigmoid"]
ACTIVATIONS: dict[Activation, type[nn.Module]] = {
    "relu": nn.ReLU,
    "relu6": nn.ReLU6,
    "hardswish": nn.Hardswish,
    "silu": nn.SiLU,
    "sigmoid": nn.Sigmoid,
    "hardsigmoid": nn.Hardsigmoid,
}
Width = Annotated[int, Field(ge=1, le=16384)]
Stride = Annotated[int, Field(ge=1, le=4)]


class Conv(Record):
    """A padded convolution, with batch norm or a bias, and an optional activation."""

    kind: Literal["conv"] = "conv"
    width: Width
    kernel: Literal[1, 3, 5, 7] = 1
    stride: Stride = 1
    groups: Width = 1
    norm_eps: float | None = Field(1e-5, gt=0)
    """None for a bias instead of batch norm."""
    activation: Activation | None = None

    @property
    def is_depthwise(self) -> bool:
        return self.groups == self.width > 1


class Gate(Record):
    """A squeeze-and-excitation layer."""

    kind: Literal["gate"] = "gate"
    squeezed: Width
    activation: Activation
    gate: Activation


class Pool(Record):
    """A 3x3 max pool or a 2x2 average pool, both with stride 2, or a global average pool."""

    kind: Literal["max", "average", "global"]


Layer = Annotated[Conv | Gate | Pool, Field(discriminator="kind")]
Chain = Annotated[tuple[Layer, ...], Field(max_length=16)]


class BlockPlan(Record):
    """The plan of a block: a chain of layers with an optional shortcut."""

    origin: int = Field(ge=0)
    """The block's index in the unmodified backbone."""
    body: Chain = Field(min_length=1)
    shortcut: Chain | None = None
    """The path that is added to the body: empty for the identity, None for no addition."""
    activation: Activation | None = None
    """Applied after the addition."""

    @property
    def has_global_pool(self) -> bool:
        return any(layer.kind == "global" for layer in self.body)

    def find_prunable_span(self) -> tuple[int, int] | None:
        """Return the indices of the two dense convolutions that enclose the prunable channels."""
        convs = [
            (index, layer)
            for index, layer in enumerate(self.body)
            if isinstance(layer, Conv) and not layer.is_depthwise
        ][-2:]
        if len(convs) < 2 or any(conv.groups > 1 or not conv.norm_eps for _, conv in convs):
            return None
        return convs[0][0], convs[1][0]

    def prune_channels(self, width_fraction: float, width_multiple: int) -> "BlockPlan":
        """Return the plan with `width_fraction` of its prunable channels."""
        if width_fraction == 1 or (span := self.find_prunable_span()) is None:
            return self
        body = list(self.body)
        for index in range(*span):
            if isinstance(conv := body[index], Conv):
                step_count = max(round(conv.width * width_fraction / width_multiple), 1)
                width = min(step_count * width_multiple, conv.width)
                groups = width if conv.is_depthwise else 1
                body[index] = conv.model_copy(update={"width": width, "groups": groups})
        return self.model_copy(update={"body": tuple(body)})

    def remove_gates(self) -> "BlockPlan":
        """Return the plan without the gates inside its prunable span."""
        first, last = self.find_prunable_span() or (0, 0)
        body = (
            layer
            for index, layer in enumerate(self.body)
            if layer.kind != "gate" or not first < index < last
        )
        return self.model_copy(update={"body": tuple(body)})

    def substitute_relu(self) -> "BlockPlan":
        """Return the plan with ReLU instead of hard swish or SiLU after its convolutions."""
        body = (
            layer.model_copy(update={"activation": "relu"})
            if isinstance(layer, Conv) and layer.activation in ("hardswish", "silu")
            else layer
            for layer in self.body
        )
        return self.model_copy(update={"body": tuple(body)})


def iterate_layer_inputs(chain: Sequence[Layer], channels: int) -> Iterator[tuple[Layer, int]]:
    """Yield each layer with its input channel count. The first layer receives `channels`."""
    for layer in chain:
        yield layer, channels
        channels = get_output_channels([layer], channels)


def get_output_channels(chain: Sequence[Layer], channels_in: int) -> int:
    return next((layer.width for layer in reversed(chain) if isinstance(layer, Conv)), channels_in)


def get_layer_stride(layer: Layer) -> int:
    if isinstance(layer, Conv):
        return layer.stride
    return 2 if layer.kind in ("max", "average") else 1


def compute_chain_stride(chain: Sequence[Layer]) -> int:
    return math.prod(map(get_layer_stride, chain))


def compute_output_size(layer: Layer, size: ImageSize) -> ImageSize:
    return (1, 1) if layer.kind == "global" else downsample_size(size, get_layer_stride(layer))


def count_layer_weights(layer: Layer, channels_in: int) -> int:
    if isinstance(layer, Conv):
        return layer.width * channels_in // layer.groups * layer.kernel**2
    return 2 * channels_in * layer.squeezed if isinstance(layer, Gate) else 0


class Block(nn.Module):
    """The module that a `BlockPlan` describes. `body` has one module for each layer of the plan."""

    def __init__(self, plan: BlockPlan, channels_in: int) -> None:
        super().__init__()
        self.plan = plan
        self.body = _build_chain(plan.body, channels_in)
        self.shortcut = None if plan.shortcut is None else _build_chain(plan.shortcut, channels_in)
        self.activation = nn.Sequential(*_build_activation(plan.activation))

    def forward(self, x: Tensor) -> Tensor:
        y = self.body(x)
        return self.activation(y if self.shortcut is None else y + self.shortcut(x))


class _SqueezeExcitation(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return x * super().forward(x)


def _build_chain(chain: Sequence[Layer], channels_in: int) -> nn.Sequential:
    layer_inputs = iterate_layer_inputs(chain, channels_in)
    return nn.Sequential(*(_build_layer(layer, channels) for layer, channels in layer_inputs))


def _build_layer(layer: Layer, channels: int) -> nn.Module:
    if isinstance(layer, Conv):
        norm = [nn.BatchNorm2d(layer.width, layer.norm_eps)] if layer.norm_eps else []
        activation = _build_activation(layer.activation)
        return nn.Sequential(_build_conv(layer, channels), *norm, *activation)
    if isinstance(layer, Gate):
        return _SqueezeExcitation(
            nn.AdaptiveAvgPool2d(1),
            nn.Conv2d(channels, layer.squeezed, 1),
            *_build_activation(layer.activation),
            nn.Conv2d(layer.squeezed, channels, 1),
            *_build_activation(layer.gate),
        )
    if layer.kind == "average":
        return nn.AvgPool2d(2, 2, ceil_mode=True, count_include_pad=False)
    return nn.MaxPool2d(3, 2, 1) if layer.kind == "max" else nn.AdaptiveAvgPool2d(1)


def _build_conv(plan: Conv, channels: int) -> nn.Conv2d:
    if plan.norm_eps and plan.is_depthwise and channels == plan.width:
        return Depthwise(channels, plan.kernel, plan.stride, dilation=1)
    if plan.norm_eps and (plan.kernel, plan.groups) == (1, 1) and plan.stride > 1:
        return StridedPointwise(channels, plan.width, plan.stride)
    geometry = plan.kernel, plan.stride, plan.kernel // 2
    return nn.Conv2d(channels, plan.width, *geometry, groups=plan.groups, bias=not plan.norm_eps)


def _build_activation(name: Activation | None) -> list[nn.Module]:
    return [ACTIVATIONS[name]()] if name else []
