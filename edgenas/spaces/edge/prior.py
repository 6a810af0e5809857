"""The prior over good edge networks, which does not depend on the data."""

import math
from typing import Any, get_args

import numpy as np

from edgenas.spaces.edge.blocks import BlockKind
from edgenas.spaces.requirements import NO_REQUIREMENTS, BackboneRequirements

StageValues = list[dict[str, Any]]
"""Gene values by name, for the stem and then each stage. Widths are not yet rounded."""

# At batch size 1, a few dense layers are faster than many small ones, on CPUs and on Jetsons.
_BLOCK_PROBABILITIES = (0.6, 0.14, 0.08, 0.1, 0.08)
_UNPADDED_PROBABILITY = 0.6


def sample_stage_values(
    short_side: float,
    stem_stride: int,
    max_stage_count: int,
    requirements: BackboneRequirements,
    rng: np.random.Generator,
) -> StageValues:
    """Sample a padded or an unpadded network, whose widths grow as the feature map shrinks.

    With any `requirements` the network is padded, because the unpadded style uses up the map.
    """
    map_side = short_side / stem_stride
    if requirements == NO_REQUIREMENTS and rng.random() < _UNPADDED_PROBABILITY:
        stem, *stages = _sample_unpadded(map_side, stem_stride, max_stage_count, rng)
    else:
        if requirements.output_strides:
            halving_count = round(math.log2(max(requirements.output_strides) / stem_stride))
        else:  # down to 3 to 7 pixels per side
            halvings = math.log2(map_side / 3) + rng.normal(0, 0.3)
            halving_count = int(np.clip(halvings, 0, max_stage_count))
        stem, *stages = _sample_padded(halving_count, max_stage_count, rng)
    width = 2 ** rng.uniform(3.5, 6)
    stem["width"] = width * 2 ** rng.normal(-0.3, 0.3)
    for stage in stages:
        is_widening = stage["downsample"] != "none" or stage["kernel"] == 1
        stage["width"] = width = width * 2 ** rng.normal(0.65 if is_widening else 0.25, 0.25)
    return [stem, *stages]


def _sample_padded(
    halving_count: int, max_stage_count: int, rng: np.random.Generator
) -> StageValues:
    """Sample a conventional network, of any block types, with `halving_count` halvings."""
    count = int(np.clip(halving_count + rng.choice(3, p=(0.3, 0.5, 0.2)), 1, max_stage_count))
    # A stage without downsampling is most useful first or last.
    stage_order = [*range(1, count - 1), *rng.permutation(sorted({0, count - 1}))]
    halving_stages = stage_order[:halving_count]
    common_block, *blocks = rng.choice(get_args(BlockKind), 1 + count, p=_BLOCK_PROBABILITIES)
    return [{"kernel": rng.choice((3, 5), p=(0.8, 0.2)), "padded": True}] + [
        {
            "depth": rng.choice((1, 2, 3, 4), p=(0.6, 0.3, 0.07, 0.03)),
            "downsample": _sample_downsampling(0.6, rng) if index in halving_stages else "none",
            "kernel": rng.choice((1, 3, 5), p=(0.04, 0.92, 0.04)),
            "block": common_block if rng.random() < 0.7 else block,
            "padded": True,
        }
        for index, block in enumerate(blocks)
    ]


def _sample_unpadded(
    map_side: float, stem_stride: int, max_stage_count: int, rng: np.random.Generator
) -> StageValues:
    """Sample a network that pools to 6 to 11 pixels per side, and then shrinks by convolutions.

    On a map that small, a padded convolution spends much of its work on the zero padding.
    """
    halvings = math.log2(map_side / 5.5) + rng.normal(0, 0.15)
    halving_count = int(np.clip(halvings, 0, max_stage_count))
    # On a large map, a 2x2 kernel is almost as accurate as a 3x3 one, in under half the time.
    layout = [
        (_sample_downsampling(0.9, rng), rng.choice((2, 3), p=(0.75, 0.25)), 1)
        for _ in range(halving_count)
    ]
    if halving_count < max_stage_count:
        layout.append(("none", 3, rng.choice((1, 2), p=(0.35, 0.65))))
    if rng.random() < 0.5:
        layout.append(("none", rng.choice((1, 2)), 1))
    return [{"kernel": 3 if stem_stride == 1 else 4, "padded": False}] + [
        {"depth": depth, "downsample": method, "kernel": kernel, "block": "plain", "padded": False}
        for method, kernel, depth in layout[:max_stage_count]
    ]


def _sample_downsampling(pool_probability: float, rng: np.random.Generator) -> str:
    return "pool" if rng.random() < pool_probability else "stride"
