"""The candidate input sizes for a dataset."""

import contextlib
import statistics

from edgenas.core.errors import EdgenasError
from edgenas.core.records import ImageSize
from edgenas.data.sources import open_image_source
from edgenas.data.splits import Dataset
from edgenas.runner.images import DECODE_ERRORS

_LONG_SIDES = (16, 24, 32, 48, 64, 96, 128, 160, 224)
_MAX_SIZE_COUNT = 5
_PRETRAINED_LONG_SIDES = (64, 96, 128, 160, 192, 224)
_MAX_UPSCALE_FACTOR = 3
_SAMPLED_IMAGE_COUNT = 15


def get_typical_size(dataset: Dataset) -> ImageSize:
    """Return the median decoded height and width of a sample of the training images."""
    source, paths, sizes = open_image_source(dataset.root), dataset.train.paths, []
    for path in paths[:: max(1, len(paths) // _SAMPLED_IMAGE_COUNT)]:
        with contextlib.suppress(*DECODE_ERRORS):  # ImageCache reports unreadable files
            image, _ = source.load_image(path)
            sizes.append((image.height, image.width))
    if not sizes:
        raise EdgenasError(
            f"The sampled training images in {dataset.root} cannot be read (first: {paths[0]!r}). "
            "Check that they are valid image files."
        )
    height, width = (statistics.median_low(lengths) for lengths in zip(*sizes, strict=True))
    return height, width


def list_input_sizes(typical_size: ImageSize) -> list[ImageSize]:
    """Return up to 5 ascending sizes with the aspect ratio of `typical_size`, and none larger."""
    max_long_side = min(max(typical_size), _LONG_SIDES[-1])
    long_sides = [side for side in _LONG_SIDES if side < 0.9 * max_long_side] + [max_long_side]
    full_size = max(4, typical_size[0]), max(4, typical_size[1])
    return [
        full_size if side == max(typical_size) else _scale_size(typical_size, side, 4)
        for side in long_sides[-_MAX_SIZE_COUNT:]
    ]


def list_pretrained_sizes(typical_size: ImageSize) -> list[ImageSize]:
    """Return ascending sizes for a pretrained backbone.

    Small images are upscaled, because a backbone expects objects near their size in pretraining.
    """
    max_long_side = _MAX_UPSCALE_FACTOR * max(typical_size)
    long_sides = [side for side in _PRETRAINED_LONG_SIDES if side <= max_long_side]
    return [
        _scale_size(typical_size, side, 16) for side in long_sides or _PRETRAINED_LONG_SIDES[:1]
    ]


def _scale_size(size: ImageSize, long_side: int, multiple: int) -> ImageSize:
    """Scale `size` to `long_side`, and round both sides to a positive multiple of `multiple`."""
    height, width = (
        multiple * max(1, round(side * long_side / max(size) / multiple)) for side in size
    )
    return height, width
