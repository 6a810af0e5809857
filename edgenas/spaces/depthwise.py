"""A depthwise convolution whose CPU backward pass uses only oneDNN's fast kernels.

The fast kernels are the forward pass, and the weight gradient of an undilated kernel 3 pixels wide.
oneDNN's other gradients cost up to 60 forward passes, and its gradient of a dilated kernel in
bfloat16 reads uninitialized memory.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional


class Depthwise(nn.Conv2d):
    """A padded depthwise convolution without a bias."""

    def __init__(self, channels: int, kernel: int, stride: int, dilation: int) -> None:
        padding = dilation * (kernel // 2)
        super().__init__(channels, channels, kernel, stride, padding, dilation, channels, False)
        self._is_slow_on_cpu = (kernel, stride, dilation) != (3, 1, 1)

    def forward(self, x: Tensor) -> Tensor:
        if x.is_cpu and self._is_slow_on_cpu and torch.is_grad_enabled():
            return _DepthwiseFunction.apply(
                x, self.weight.to(x.dtype), self.stride[0], self.dilation[0]
            )
        return super().forward(x)


class _DepthwiseFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, stride: int, dilation: int) -> Tensor:
        ctx.stride, ctx.dilation, ctx.shape = stride, dilation, x.shape
        ctx.padding = dilation * (weight.shape[-1] // 2)
        ctx.save_for_backward(weight, x if ctx.needs_input_grad[1] else None)
        return functional.conv2d(x, weight, None, stride, ctx.padding, dilation, len(weight))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, None, None]:
        weight, x = ctx.saved_tensors
        if ctx.stride > 1:  # equivalent to stride 1 with zero gradient at the skipped outputs
            upsampled = torch.empty(ctx.shape, dtype=grad.dtype, memory_format=torch.channels_last)
            upsampled.zero_()[..., :: ctx.stride, :: ctx.stride] = grad
            grad = upsampled
        x_grad = None
        if ctx.needs_input_grad[0]:
            flipped = weight.flip(2, 3)
            x_grad = functional.conv2d(
                grad, flipped, None, 1, ctx.padding, ctx.dilation, len(weight)
            )
        weight_grad = (
            None if x is None else _compute_weight_grad(grad, x, ctx.padding, ctx.dilation)
        )
        return x_grad, weight_grad, None, None


def _compute_weight_grad(grad: Tensor, x: Tensor, padding: int, dilation: int) -> Tensor:
    """Return the weight gradient, assembled from the center column and symmetric pairs."""
    # oneDNN's fast path needs a map at least as large as the convolution kernel.
    height, width = x.shape[2:]
    multiple = math.lcm(*range(dilation, padding + 1, dilation))
    padded_width = multiple * math.ceil(max(width, 3 * padding) / multiple)
    extra = padded_width - width, max(2 * padding + 1 - height, 0)
    if any(extra):
        grad, x = (functional.pad(tensor, (0, extra[0], 0, extra[1])) for tensor in (grad, x))
    columns = _compute_three_column_grad(grad, x, padding, dilation)
    for distance in range(2 * dilation, padding + 1, dilation):
        outer = _compute_three_column_grad(grad, x, padding, distance)
        columns = torch.cat([outer[..., :1], columns, outer[..., 2:]], dim=3)
    return columns[:, :, ::dilation]


def _compute_three_column_grad(grad: Tensor, x: Tensor, padding: int, distance: int) -> Tensor:
    """Return the gradient of the kernel columns at offsets `-distance`, 0 and `distance`.

    Folding every `distance` consecutive pixels into the channel axis makes those columns adjacent.
    """
    batch_size, channels, height, _ = x.shape
    folded_channels = distance * channels
    grad, x = (
        tensor.permute(0, 2, 3, 1)
        .reshape(batch_size, height, -1, folded_channels)
        .permute(0, 3, 1, 2)
        for tensor in (grad, x)
    )
    kernel = x.new_empty(folded_channels, 1, 2 * padding + 1, 3)
    ones, output_mask = [1, 1], [False, True, False]
    grad_by_offset = torch.ops.aten.convolution_backward(
        grad, x, kernel, None, ones, [padding, 1], ones, False, [0, 0], folded_channels, output_mask
    )[1]
    return grad_by_offset.reshape(distance, channels, 1, -1, 3).sum(dim=0)
