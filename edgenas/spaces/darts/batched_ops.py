"""Ops for all the edges that leave one state, batched along the channel axis."""

from collections.abc import Sequence

from torch import Tensor, nn
from torch.nn import functional

from edgenas.spaces.darts.ops import AveragePool, FactorizedReduce
from edgenas.spaces.depthwise import Depthwise


class WeightedNorm(nn.BatchNorm2d):
    """Batch norm scaled by the edges' mixing weights, which saves a forward and a backward pass."""

    def __init__(self, channels: int) -> None:
        super().__init__(channels, affine=False)

    def forward(self, x: Tensor, weights: Tensor | None = None) -> Tensor:
        scale = None
        if weights is not None:  # copy: the CPU backward kernel misreads an expanded view
            scale = weights.repeat_interleave(self.num_features // len(weights))
        assert self.momentum is not None
        return functional.batch_norm(
            x, self.running_mean, self.running_var, scale, None, self.training, self.momentum
        )


class BatchedConv(nn.Module):
    """A separable or dilated convolution on `edge_count` edges, without its initial ReLU."""

    def __init__(self, op: str, edge_count: int, channels: int, stride: int) -> None:
        super().__init__()
        kernel, width, is_dilated = int(op[-1]), edge_count * channels, op.startswith("dil")
        self.input_step = stride if is_dilated else 1
        """A strided, dilated op reads only every second pixel, so the caller subsamples."""
        dilation = 2 // stride if is_dilated else 1

        def build_separable(stride: int) -> list[nn.Module]:
            pointwise = nn.Conv2d(width, width, 1, groups=edge_count, bias=False)
            return [Depthwise(width, kernel, stride, dilation), pointwise]

        layers = build_separable(stride // self.input_step)
        if not is_dilated:
            layers += [WeightedNorm(width), nn.ReLU(inplace=True), *build_separable(1)]
        self.layers, self.norm = nn.Sequential(*layers), WeightedNorm(width)

    def forward(self, copies: Tensor, weights: Tensor) -> Tensor:
        """`copies` is the state after ReLU, repeated along the channel axis for each edge."""
        return self.norm(self.layers(copies), weights)


class SharedPool(nn.Module):
    """A pooling op. It has no weights, so all the edges that leave a state share its output."""

    def __init__(self, op: str, channels: int, stride: int) -> None:
        super().__init__()
        self.pool = nn.MaxPool2d(3, stride, 1) if op.startswith("max") else AveragePool(stride)
        self.norm = WeightedNorm(channels)

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(self.pool(x))


class BatchedReduce(nn.ModuleList):
    """The strided skip connection, with separate weights for each edge."""

    def __init__(self, edge_count: int, channels: int) -> None:
        super().__init__(FactorizedReduce(channels, channels, False) for _ in range(edge_count))

    def forward(self, x: Tensor) -> Sequence[Tensor]:
        return [reduce(x) for reduce in self]
