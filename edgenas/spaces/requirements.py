"""The feature maps that a backbone provides and a head requires. This module needs no torch."""

from collections.abc import Sequence
from typing import NamedTuple

from edgenas.core.errors import EdgenasError
from edgenas.core.records import ImageSize


class BackboneRequirements(NamedTuple):
    """Constraints that every network of a space satisfies. The default constrains nothing."""

    output_strides: tuple[int, ...] = ()
    """The network has a stage with each of these output strides. A head does not read stages with
    a larger stride than all of them, so a space omits those stages as far as its genes allow."""
    aligned: bool = False
    """Each side of a feature map is exactly `ceil(input side / stride)`."""


NO_REQUIREMENTS = BackboneRequirements()


class FeatureMap(NamedTuple):
    """The shape of one stage's output at the network's input size."""

    channels: int
    stride: int
    size: ImageSize


def downsample_size(size: ImageSize, stride: int) -> ImageSize:
    """Return `ceil(size / stride)`, the output size of a padded layer with `stride`."""
    return -(-size[0] // stride), -(-size[1] // stride)


def find_stage_indices(stage_strides: Sequence[int], strides: Sequence[int]) -> list[int]:
    """Return, for each of `strides`, the index of its last occurrence in `stage_strides`."""
    last_indices = {stride: index for index, stride in enumerate(stage_strides)}
    for stride in strides:
        if stride not in last_indices:
            raise EdgenasError(
                f"The backbone has no stage with output stride {stride} (available strides: "
                f"{', '.join(map(str, last_indices))}). Use a network that has one."
            )
    return [last_indices[stride] for stride in strides]


def require_feature_maps(
    feature_maps: Sequence[FeatureMap], input_size: ImageSize, requirements: BackboneRequirements
) -> None:
    """Raise EdgenasError unless a backbone with `feature_maps` meets `requirements`."""
    for _, stride, size in select_feature_maps(feature_maps, requirements.output_strides):
        expected_size = downsample_size(input_size, stride)
        if requirements.aligned and size != expected_size:
            raise EdgenasError(
                f"The backbone's feature map at stride {stride} is {size[0]}x{size[1]}, and the "
                f"task requires {expected_size[0]}x{expected_size[1]}. Use padded stages."
            )


def select_feature_maps(
    feature_maps: Sequence[FeatureMap], strides: Sequence[int]
) -> list[FeatureMap]:
    """Return, for each of `strides`, the last of `feature_maps` with that stride."""
    indices = find_stage_indices([feature_map.stride for feature_map in feature_maps], strides)
    return [feature_maps[index] for index in indices]
