"""The protocols that every search space implements, and the layers that the spaces share."""

from collections import OrderedDict
from collections.abc import Sequence
from itertools import accumulate
from typing import Annotated, Any, Protocol

import numpy as np
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from edgenas.core.records import Architecture, Gene, Genotype, ImageSize
from edgenas.spaces.requirements import FeatureMap, find_stage_indices

SideLength = Annotated[int, Field(ge=4, le=2048)]

HEAD_KEY = "head"
"""The key of an architecture that holds the head's config, if the head has one."""


def remove_head(architecture: Architecture) -> Architecture:
    """Return a copy of `architecture` without the head's config."""
    return {key: value for key, value in architecture.items() if key != HEAD_KEY}


def format_stage_name(index: int) -> str:
    """Return the module name of the stage at `index`. Stage 0 is the stem."""
    return f"stage{index}" if index else "stem"


class FeatureExtractor(nn.Sequential):
    """Named stages of blocks that map normalized images to a feature map."""

    auxiliary_channels = 0
    """The channel count of the second output of `forward_with_auxiliary`, which feeds a
    training-only head. The layers that compute that output have "auxiliary" in their names."""

    backbone: str | None = None
    """The pretrained network that supplies the initial weights, if any."""

    supports_any_input_size = True
    """If False, an image smaller than the input size may shrink to an empty feature map."""

    def __init__(
        self, stages: dict[str, list[nn.Module]], channels: list[int], strides: list[int]
    ) -> None:
        super().__init__(
            OrderedDict((name, nn.Sequential(*blocks)) for name, blocks in stages.items())
        )
        self.blocks = [block for blocks in stages.values() for block in blocks]
        self.channels = channels
        """Each stage's output channel count."""
        self.strides = strides
        """Each stage's output stride, in input pixels per output pixel."""

    def get_stage_indices(self, strides: Sequence[int]) -> list[int]:
        """Return, for each of `strides`, the index of the last stage with that output stride."""
        return find_stage_indices(self.strides, strides)

    def compute_stage_outputs(self, images: Tensor) -> list[Tensor]:
        """Return each stage's feature map. torch.fx can trace this method."""
        return list(accumulate(self, lambda x, stage: stage(x), initial=images))[1:]

    def forward_with_auxiliary(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Return the last feature map and the auxiliary one. Requires `auxiliary_channels` > 0."""
        raise NotImplementedError

    def update_schedule(self, progress: float, epochs: float) -> None:
        """Update scheduled regularization before a step, at `progress` (0 to 1) of `epochs`."""


class Normalize(nn.Module):
    """Standardizes each channel with a fixed mean and variance."""

    mean: Tensor
    variance: Tensor
    eps = 1e-4

    def __init__(self, channels: int = 3) -> None:
        super().__init__()
        self.register_buffer("mean", Tensor([0.5] * channels))
        self.register_buffer("variance", Tensor([0.0625] * channels))

    def forward(self, images: Tensor) -> Tensor:
        return functional.batch_norm(images, self.mean, self.variance, eps=self.eps)


class StridedPointwise(nn.Conv2d):
    """A strided 1x1 convolution, computed as a slice followed by an unstrided convolution.

    With a stride above 1, oneDNN's AVX-512 backward pass overruns its buffers on a large
    channels-last input with fewer than 16 channels. It then crashes or returns wrong gradients.
    """

    def __init__(self, channels_in: int, channels_out: int, stride: int = 2) -> None:
        super().__init__(channels_in, channels_out, 1, stride, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return functional.conv2d(x[..., :: self.stride[0], :: self.stride[1]], self.weight)


class OffsetConv2d(StridedPointwise):
    """A `StridedPointwise` over the odd rows and columns, zero-padded to the same output size."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(functional.pad(x, (-1, 1, -1, 1)))


class Buildable(Protocol):
    """A description from which a feature extractor can be built."""

    @property
    def input_size(self) -> ImageSize: ...

    def build(self) -> FeatureExtractor: ...


class ArchitectureSpec(Buildable, Protocol):
    """One validated network of a space. Building it needs neither the genes nor the space."""

    def list_feature_maps(self) -> list[FeatureMap]:
        """Return each stage's output shape at `input_size`, without building the network."""

    def count_weights(self) -> int:
        """Return the approximate weight count, for memory checks, without allocating weights."""

    def format_summary(self) -> str:
        """Return a one-line, human-readable description."""

    def as_backbone(self) -> "ArchitectureSpec":
        """Return the spec without classifier-only layers. The other weights keep their keys."""

    def model_dump(self, *, mode: Any) -> Architecture: ...


class Space(Protocol):
    """A family of networks, addressed by genotypes."""

    genes: Sequence[Gene]
    value_probabilities: Sequence[np.ndarray] | None
    """For each gene, the probability that each value is the best, if a supernet has learned it."""
    work_families: Sequence[str]
    """For each workload entry, a name that it shares with entries of a similar unit latency.
    The latency model has priors for "macs", "calls" and "values"."""

    def canonicalize(self, genotype: Genotype) -> Genotype:
        """Return the one genotype that represents all genotypes of the same network."""

    def sample_genotype(self, rng: np.random.Generator) -> Genotype:
        """Sample a canonical genotype from the space's prior over good networks."""

    def compute_descriptors(self, genotype: Genotype) -> Sequence[float]:
        """Return a few cheap numeric features that correlate with the network's quality."""

    def get_depth(self, genotype: Genotype) -> float | None:
        """Return the sequential layer count, or None if depth does not slow early training."""

    def get_workload(self, genotype: Genotype) -> Sequence[float]:
        """Return non-negative amounts of work, of which latency is roughly a weighted sum."""

    def estimate_workload(self, architecture: Architecture) -> Sequence[float] | None:
        """Return the workload of `architecture`, even if the genes cannot express that network.

        Returns None if the network belongs to another space or has another kind of head.
        """

    def list_smallest_genotypes(self) -> list[Genotype]:
        """Return a few genotypes that include the fastest network for any device."""

    def list_seed_genotypes(self) -> list[list[Genotype]]:
        """Return series of seed genotypes, each ordered fastest first.

        The last genotype of each series that meets the latency budget is always evaluated.
        """

    def list_baseline_genotypes(self) -> list[list[Genotype]]:
        """Return series like `list_seed_genotypes`, of networks available without a search."""

    def create_spec(self, genotype: Genotype) -> ArchitectureSpec:
        """Return the spec of the genotype's network, without any head."""

    def get_architecture(self, genotype: Genotype) -> Architecture:
        """Return the genotype's network in JSON form."""
