"""The base class of every task's model, and the generic network of a backbone and a head."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Protocol

import safetensors.torch
import torch
from torch import Tensor, nn

from edgenas.core.errors import EdgenasError
from edgenas.core.records import Architecture, ImageSize, JsonObject
from edgenas.spaces.backbone import Backbone
from edgenas.spaces.base import Buildable, Normalize
from edgenas.spaces.registry import parse_architecture

_AUXILIARY_LOSS_WEIGHT = 0.4


class HeadBuilder(Protocol):
    """Builds a Network's head. `config` is the architecture's "head" value, if it has one."""

    def get_head_strides(self, config: JsonObject | None) -> Sequence[int]:
        """Return the strides of the feature maps that the head reads, or () for the last map."""

    def build_head(self, channels: Sequence[int], config: JsonObject | None) -> nn.Module:
        """Return a module that takes one feature map argument for each of `channels`."""


class TaskModel(nn.Module, ABC):
    """All the weights of a task's model. Its input is RGB in 0..1, as NCHW."""

    input_size: ImageSize

    @abstractmethod
    def get_image_model(self) -> "ImageModel":
        """Return the module that a recipe initializes, which holds the backbone."""

    @abstractmethod
    def load_backbone_weights(self, weights: bytes) -> None:
        """Load the backbone from the safetensors file of any model that has the same backbone."""

    def count_params(self) -> int:
        """Return the number of exported parameters, which excludes auxiliary layers."""
        return sum(
            parameter.numel()
            for name, parameter in self.named_parameters()
            if "auxiliary" not in name
        )

    def dump_weights(self) -> bytes:
        """Return the parameters and buffers as a safetensors file."""
        return dump_tensors(self.state_dict())

    def load_weights(self, weights: bytes) -> None:
        self.load_state_dict(safetensors.torch.load(weights))


class Network(TaskModel):
    """A backbone and a head, as one graph that is trained, timed and exported."""

    def __init__(
        self, architecture: Architecture | Buildable, head_builder: HeadBuilder, seed: int = 0
    ) -> None:
        super().__init__()
        config = architecture.get("head") if isinstance(architecture, dict) else None
        strides = head_builder.get_head_strides(config)
        if isinstance(architecture, dict):
            spec = parse_architecture(architecture)
            # Global pooling and an auxiliary branch serve only a head that reads the last map.
            architecture = spec.as_backbone() if strides else spec
        self.input_size = architecture.input_size
        self.normalise = Normalize()
        with torch.random.fork_rng(devices=[]):  # preserve the caller's random state
            torch.default_generator.manual_seed(seed)
            self.features = features = architecture.build()
            self._stage_indices = list(features.get_stage_indices(strides)) if strides else []
            channels = [features.channels[index] for index in self._stage_indices or [-1]]
            self.head = head_builder.build_head(channels, config)
            self.auxiliary_head = (
                head_builder.build_head([features.auxiliary_channels], config)
                if features.auxiliary_channels
                else None
            )

    def forward(self, images: Tensor) -> Any:
        images = self.normalise(images)
        if not self._stage_indices:
            return self.head(self.features(images))
        feature_maps = self.features.compute_stage_outputs(images)
        return self.head(*(feature_maps[index] for index in self._stage_indices))

    def compute_weighted_outputs(self, images: Tensor) -> list[tuple[float, Any]]:
        """Return the loss weight and the outputs of the head, and then of any auxiliary head."""
        if self.auxiliary_head is None:
            return [(1, self(images))]
        feature_map, auxiliary_map = self.features.forward_with_auxiliary(self.normalise(images))
        return [
            (1, self.head(feature_map)),
            (_AUXILIARY_LOSS_WEIGHT, self.auxiliary_head(auxiliary_map)),
        ]

    def get_image_model(self) -> "Network":
        return self

    def load_backbone_weights(self, weights: bytes) -> None:
        stored = {
            name.removeprefix("encoder."): tensor
            for name, tensor in safetensors.torch.load(weights).items()
        }
        names = [
            name
            for name in self.state_dict()
            if name.startswith(("normalise.", "features.")) and "auxiliary" not in name
        ]
        if missing := [name for name in names if name not in stored]:
            raise EdgenasError(
                f"The initial weights lack {len(missing)} of the backbone's {len(names)} tensors "
                f"(first: {missing[0]!r}). Use weights that were trained with this architecture."
            )
        self.load_state_dict({name: stored[name] for name in names}, strict=False)


ImageModel = Network | Backbone
"""A module that applies `normalise` and then `features` to images of `input_size`."""


def dump_tensors(tensors: dict[str, Tensor]) -> bytes:
    """Return `tensors` as a safetensors file."""
    return safetensors.torch.save(
        {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}
    )
