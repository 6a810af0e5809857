"""The stems. Each returns the two inputs of the first cell."""

from collections.abc import Sequence

from torch import Tensor, nn

_MIN_IMAGENET_SIDE = 96


class CifarStem(nn.Module):
    """One unstrided convolution, whose output is both inputs of the first cell."""

    stride = 1
    channel_multiplier = 3

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.channels = self.channel_multiplier * channels
        self.layers = nn.Sequential(*_build_conv_norm(3, self.channels, stride=1))

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        state = self.layers(images)
        return state, state


class ImageNetStem(nn.Module):
    """Three strided convolutions. The first output has stride 4, and the second stride 8."""

    stride = 8
    channel_multiplier = 1

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.channels, half = channels, channels // 2
        self.first = nn.Sequential(
            *_build_conv_norm(3, half, 2), nn.ReLU(), *_build_conv_norm(half, channels, 2)
        )
        self.second = nn.Sequential(nn.ReLU(), *_build_conv_norm(channels, channels, 2))

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        state = self.first(images)
        return state, self.second(state)


STEMS: dict[str, type[CifarStem | ImageNetStem]] = {"cifar": CifarStem, "imagenet": ImageNetStem}


def select_stem(size: Sequence[int]) -> str:
    """Return the key in `STEMS` of the stem for images of `size`."""
    return "imagenet" if min(size) >= _MIN_IMAGENET_SIDE else "cifar"


def _build_conv_norm(channels_in: int, channels_out: int, stride: int) -> list[nn.Module]:
    conv = nn.Conv2d(channels_in, channels_out, 3, stride, padding=1, bias=False)
    return [conv, nn.BatchNorm2d(channels_out)]
