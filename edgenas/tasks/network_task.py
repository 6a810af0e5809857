"""The base class of the tasks whose model is one backbone and one head."""

from abc import abstractmethod
from collections.abc import Sequence

import numpy as np
from torch import nn

from edgenas.core.records import Architecture, JsonObject
from edgenas.spaces.base import Buildable
from edgenas.tasks.spec import SpecT
from edgenas.tasks.task import GraphSpec, Task
from edgenas.training.model import Network


class NetworkTask(Task[SpecT, Network]):
    """A task that supplies a Network's head.

    `config` is the architecture's "head" value, or None if the task has no head space.
    """

    output_names: Sequence[str]
    """The name in the exported graph of each tensor that the head returns."""

    @abstractmethod
    def build_head(self, channels: Sequence[int], config: JsonObject | None) -> nn.Module:
        """Return a module that takes one feature map argument for each of `channels`."""

    def get_head_strides(self, config: JsonObject | None) -> Sequence[int]:
        """Return the strides of the feature maps that the head reads, or () for the last map."""
        return self.spec.backbone_requirements.output_strides

    def build_model(self, architecture: Architecture | Buildable, seed: int = 0) -> Network:
        return Network(architecture, self, seed)

    def list_export_graphs(self, model: Network) -> list[GraphSpec]:
        inputs = {"input": np.zeros((1, 3, *model.input_size), np.float32)}
        return [GraphSpec("model", model, inputs, self.output_names, model.count_params())]
