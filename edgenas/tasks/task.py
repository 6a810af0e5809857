"""The part of a task that needs torch: its model, its training and its export graphs."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Generic, NamedTuple, TypeVar

import numpy as np
from torch import nn

from edgenas.core.errors import EdgenasError
from edgenas.core.records import Architecture, JsonObject, Precision
from edgenas.device.guard import MemoryGuard
from edgenas.runner.predictors.base import Predictor
from edgenas.spaces.base import HEAD_KEY
from edgenas.spaces.composite import HeadSpace
from edgenas.spaces.registry import parse_architecture
from edgenas.spaces.requirements import require_feature_maps
from edgenas.tasks.spec import SpecT
from edgenas.training.model import TaskModel
from edgenas.training.module import TrainingModule, TrainingSetup

ModelT = TypeVar("ModelT", bound=TaskModel)

# The module, the file that it is loaded from, and the casts that measuring its footprint makes.
_BUILD_BYTES_PER_WEIGHT = 4 * 4


class GraphSpec(NamedTuple):
    """One ONNX graph of a bundle. The first graph takes the images as its only input."""

    name: str
    """The stem of its .onnx and .engine files."""
    module: nn.Module
    inputs: Mapping[str, np.ndarray]
    """An array with the shape and dtype of each argument of `module`, by input name."""
    output_names: Sequence[str]
    parameter_count: int
    calls_per_image: float = 1.0
    """An estimate, which weights the graph's latency and multiply-adds before an export."""
    append_softmax: bool = False
    """Replace the only output with its FP32 softmax over axis 1, named "probabilities"."""


class BundleAssets(NamedTuple):
    """What the task's Predictor needs beside the graphs."""

    manifest: JsonObject
    """The task's fields of bundle.json."""
    files: dict[str, bytes]


class Task(ABC, Generic[SpecT, ModelT]):
    def __init__(self, spec: SpecT) -> None:
        self.spec = spec

    @abstractmethod
    def build_model(self, architecture: Architecture, seed: int = 0) -> ModelT:
        """Build the backbone and the head on the CPU, with random weights from `seed`."""

    @abstractmethod
    def create_training_module(self, model: ModelT, setup: TrainingSetup) -> TrainingModule:
        """Bind `model`, which has its initial weights, to the examples, loss and optimizers."""

    @abstractmethod
    def list_export_graphs(self, model: ModelT) -> list[GraphSpec]:
        """Return the graphs that are timed in a search and written to a bundle."""

    @abstractmethod
    def create_bundle_assets(
        self, model: ModelT, classes: list[str], precision: Precision, max_batch: int
    ) -> BundleAssets: ...

    def create_head_space(self, width_multiple: int) -> HeadSpace | None:
        """Return the head's genes and latency workload, or None if the head is fixed."""
        return None

    def create_batched_predictor(
        self, model: ModelT, device: str, guard: MemoryGuard
    ) -> Predictor | None:
        """Return a PyTorch predictor that is faster than running the export graphs, if any."""
        return None

    def list_warnings(self, model: ModelT) -> list[str]:
        """Return what the user should know before `model` is trained."""
        return []

    def complete_architecture(self, architecture: Architecture) -> Architecture:
        """Return a user's `architecture` with the default of each head option that it omits.

        Raises EdgenasError for an unknown option, or a backbone that does not suit the task.
        """
        if (requirements := self.spec.backbone_requirements).output_strides:
            backbone = parse_architecture(architecture).as_backbone()
            require_feature_maps(backbone.list_feature_maps(), backbone.input_size, requirements)
        space, config = self.create_head_space(1), architecture.get(HEAD_KEY, {})
        defaults = space.get_config(space.get_default_genotype()) if space else {}
        if not isinstance(config, dict) or config.keys() - defaults.keys():
            raise EdgenasError(
                f'The network\'s "{HEAD_KEY}" is {config!r:.100}, but the head options of the task '
                f"{self.spec.name} are: {', '.join(defaults) or 'none'}."
            )
        return architecture | {HEAD_KEY: defaults | config} if defaults else architecture

    def estimate_weight_count(self, architecture: Architecture) -> int:
        """Estimate the model's size without building it, to check that it fits in memory."""
        return parse_architecture(architecture).count_weights()

    def load_model(
        self,
        architecture: Architecture,
        guard: MemoryGuard,
        weights: bytes | None = None,
        seed: int = 0,
    ) -> ModelT:
        """Build the model if `guard` has the memory, and load any safetensors `weights`."""
        weight_count = self.estimate_weight_count(architecture)
        guard.require_memory(_BUILD_BYTES_PER_WEIGHT * weight_count, "Building the network")
        model = self.build_model(architecture, seed)
        if weights is not None:
            model.load_weights(weights)
        return model
