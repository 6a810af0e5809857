"""The ops on a cell's edges, and the layers around them. No convolution has a bias."""

import torch
from torch import Tensor, nn

from edgenas.spaces.base import OffsetConv2d, StridedPointwise
from edgenas.spaces.darts.cells import Op
from edgenas.spaces.depthwise import Depthwise


class FactorizedReduce(nn.Module):
    """Halves the map with two 1x1 convolutions, which read the diagonal of each 2x2 window."""

    def __init__(self, channels_in: int, channels_out: int, affine: bool = True) -> None:
        super().__init__()
        self.relu = nn.ReLU()
        self.even = StridedPointwise(channels_in, channels_out // 2)
        self.odd = OffsetConv2d(channels_in, channels_out - channels_out // 2)
        self.norm = nn.BatchNorm2d(channels_out, affine=affine)

    def forward(self, x: Tensor) -> Tensor:
        x = self.relu(x)
        return self.norm(torch.cat([self.even(x), self.odd(x)], 1))


class AveragePool(nn.AvgPool2d):
    """A 3x3 average pool that trains in the contiguous memory format on CUDA.

    Until July 2026, torch's CUDA gradient was wrong in channels-last (PyTorch bug 188344).
    """

    def __init__(self, stride: int) -> None:
        super().__init__(3, stride, padding=1, count_include_pad=False)

    def forward(self, x: Tensor) -> Tensor:
        if x.is_cpu or not x.requires_grad:
            return super().forward(x)
        pooled = super().forward(x.clone(memory_format=torch.contiguous_format))
        return pooled.contiguous(memory_format=torch.channels_last)


def build_adapter(channels_in: int, channels: int, halves: bool, affine: bool = True) -> nn.Module:
    """Build the layers that convert an earlier cell's output to a cell's channels and size."""
    if halves:
        return FactorizedReduce(channels_in, channels, affine)
    conv = nn.Conv2d(channels_in, channels, 1, bias=False)
    return nn.Sequential(nn.ReLU(), conv, nn.BatchNorm2d(channels, affine=affine))


def build_op(op: Op, channels: int, stride: int) -> nn.Module | None:
    """Build the module of `op`, or return None for the identity."""
    match op:
        case "skip_connect":
            return None if stride == 1 else FactorizedReduce(channels, channels)
        case "max_pool_3x3":
            return nn.MaxPool2d(3, stride, padding=1)
        case "avg_pool_3x3":
            return AveragePool(stride)
        case "conv_7x1_1x7":
            horizontal = nn.Conv2d(channels, channels, (1, 7), (1, stride), (0, 3), bias=False)
            vertical = nn.Conv2d(channels, channels, (7, 1), (stride, 1), (3, 0), bias=False)
            return nn.Sequential(nn.ReLU(), horizontal, vertical, nn.BatchNorm2d(channels))
    kernel = int(op[-1])
    if op.startswith("dil"):
        return nn.Sequential(*_build_separable(channels, kernel, stride, dilation=2))
    return nn.Sequential(
        *_build_separable(channels, kernel, stride), *_build_separable(channels, kernel, 1)
    )


def _build_separable(channels: int, kernel: int, stride: int, dilation: int = 1) -> list[nn.Module]:
    return [
        nn.ReLU(),
        Depthwise(channels, kernel, stride, dilation),
        nn.Conv2d(channels, channels, 1, bias=False),
        nn.BatchNorm2d(channels),
    ]
