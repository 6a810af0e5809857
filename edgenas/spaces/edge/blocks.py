"""The edge space's blocks as plans, from which both the modules and the costs are derived."""

import functools
import math
from typing import Literal, NamedTuple

from torch import Tensor, nn

from edgenas.core.records import ImageSize
from edgenas.spaces.base import StridedPointwise
from edgenas.spaces.depthwise import Depthwise
from edgenas.spaces.requirements import downsample_size

BlockKind = Literal["plain", "residual", "bottleneck", "fused", "depthwise"]
_FUSED_EXPANSION = 2
_DEPTHWISE_EXPANSION = 4


class Conv(NamedTuple):
    """The plan of a convolution with batch norm and an optional ReLU."""

    channels_in: int
    channels_out: int
    kernel: int
    stride: int = 1
    depthwise: bool = False
    relu: bool = True
    padded: bool = True

    @property
    def padding(self) -> int:
        return (self.kernel - 1) // 2 if self.padded else 0

    @property
    def groups(self) -> int:
        return self.channels_in if self.depthwise else 1

    @property
    def weight_count(self) -> int:
        return self.channels_out * self.channels_in // self.groups * self.kernel**2

    def compute_output_size(self, size: ImageSize) -> ImageSize:
        height, width = (
            (side + 2 * self.padding - self.kernel) // self.stride + 1 for side in size
        )
        return height, width


class BlockPlan(NamedTuple):
    """The plan of a block: a chain of convolutions, with an optional shortcut and pooling."""

    body: tuple[Conv, ...]
    shortcut: tuple[Conv, ...] | None = None
    """The path that is added to the body: empty for the identity, None for no addition."""
    relu_after_sum: bool = False
    pool_first: bool = False
    pool_last: bool = False
    """Only for plain blocks. It trains faster than `pool_first` in the next block."""

    @property
    def stride(self) -> int:
        pool_count = self.pool_first + self.pool_last
        return math.prod(conv.stride for conv in self.body) * 2**pool_count

    def compute_output_size(self, size: ImageSize) -> ImageSize:
        size = downsample_size(size, 2) if self.pool_first else size
        for conv in self.body:
            size = conv.compute_output_size(size)
        return downsample_size(size, 2) if self.pool_last else size


@functools.lru_cache(2**12)
def plan_block(kind: BlockKind, conv: Conv, width_multiple: int) -> BlockPlan:
    """Return the block of type `kind` that replaces the plain convolution `conv`."""
    channels_in, width, kernel, stride = conv[:4]
    preserves_shape = channels_in == width and stride == 1
    projection = () if preserves_shape else (Conv(channels_in, width, 1, stride, relu=False),)
    identity = () if preserves_shape else None
    body: tuple[Conv, ...]
    match kind:
        case "plain":
            return BlockPlan((conv,))
        case "residual":
            body = Conv(channels_in, width, kernel, stride), Conv(width, width, kernel, relu=False)
            return BlockPlan(body, projection, relu_after_sum=True)
        case "bottleneck":
            inner_width = max(1, round(width / 2 / width_multiple)) * width_multiple
            body = (
                Conv(channels_in, inner_width, 1),
                Conv(inner_width, inner_width, kernel, stride),
                Conv(inner_width, width, 1, relu=False),
            )
            return BlockPlan(body, projection, relu_after_sum=True)
        case "fused":
            inner_width = _FUSED_EXPANSION * channels_in
            body = (
                Conv(channels_in, inner_width, kernel, stride),
                Conv(inner_width, width, 1, relu=False),
            )
            return BlockPlan(body, identity)
        case "depthwise":
            inner_width = _DEPTHWISE_EXPANSION * channels_in
            body = (
                Conv(channels_in, inner_width, 1),
                Conv(inner_width, inner_width, kernel, stride, depthwise=True),
                Conv(inner_width, width, 1, relu=False),
            )
            return BlockPlan(body, identity)


class Block(nn.Module):
    """The module that a `BlockPlan` describes."""

    def __init__(self, plan: BlockPlan) -> None:
        super().__init__()
        self.pool = _build_pool() if plan.pool_first else None
        layers = _build_layers(plan.body)
        self.body = _PooledConv(*layers) if plan.pool_last else layers
        self.shortcut = None if plan.shortcut is None else _build_layers(plan.shortcut)
        self.relu = nn.ReLU(inplace=True) if plan.relu_after_sum else None

    def forward(self, x: Tensor) -> Tensor:
        if self.pool is not None:
            x = self.pool(x)
        y = self.body(x)
        if self.shortcut is not None:
            y = y + self.shortcut(x)
        return y if self.relu is None else self.relu(y)


class _PooledConv(nn.Sequential):
    """Convolution, batch norm, ReLU and max pooling. Training pools right after the convolution.

    That order saves 75% of the work and memory of the batch norm and the ReLU. The function is the
    same, because both are monotonic while the batch norm's scale is positive, so it is frozen.
    """

    def __init__(self, conv: nn.Module, norm: nn.Module, relu: nn.Module) -> None:
        super().__init__(conv, norm, relu, _build_pool())
        norm.weight.requires_grad_(False)

    def forward(self, x: Tensor) -> Tensor:
        conv, norm, relu, pool = self
        return relu(norm(pool(conv(x)))) if self.training else super().forward(x)


def _build_pool() -> nn.MaxPool2d:
    # ceil_mode drops no pixel, and gives the same size as a padded convolution with stride 2.
    return nn.MaxPool2d(2, ceil_mode=True)


def _build_conv(conv: Conv) -> nn.Conv2d:
    if conv.kernel == 1 and conv.stride > 1:
        return StridedPointwise(conv.channels_in, conv.channels_out, conv.stride)
    if conv.depthwise:
        return Depthwise(conv.channels_in, conv.kernel, conv.stride, dilation=1)
    shape = conv.channels_in, conv.channels_out, conv.kernel, conv.stride, conv.padding
    return nn.Conv2d(*shape, bias=False)


def _build_layers(convs: tuple[Conv, ...]) -> nn.Sequential:
    layers = nn.Sequential()
    for conv in convs:
        layers.append(_build_conv(conv))
        # A high momentum lets the running statistics converge in a short training.
        layers.append(nn.BatchNorm2d(conv.channels_out, momentum=0.2))
        if conv.relu:
            layers.append(nn.ReLU(inplace=True))
    return layers
