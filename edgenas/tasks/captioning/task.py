"""A captioner's model, training module and export graphs."""

import math
from dataclasses import replace

import numpy as np
from torch import nn

from edgenas.core.records import Architecture, Precision
from edgenas.data.pixels import PixelFile
from edgenas.device.guard import MemoryGuard
from edgenas.runner.predictors.captioner import ENCODER_OUTPUTS, STEP_OUTPUTS
from edgenas.tasks.captioning.feature_cache import cache_feature_maps
from edgenas.tasks.captioning.inference import TorchCaptioner
from edgenas.tasks.captioning.model import CaptionNetwork
from edgenas.tasks.captioning.spec import MAX_CAPTION_WORDS, CaptioningSpec
from edgenas.tasks.captioning.training import CaptioningModule
from edgenas.tasks.task import BundleAssets, GraphSpec, Task
from edgenas.training.module import TrainingSetup

_MIN_GRID_POSITIONS = 4
# The head's and the decoder's weights, without the vocabulary's, in units of decoder_size ** 2.
_SQUARE_MATRIX_COUNT = 20


class CaptioningTask(Task[CaptioningSpec, CaptionNetwork]):
    """An encoder graph that runs once per image, and a decoder graph that runs once per word."""

    def build_model(self, architecture: Architecture, seed: int = 0) -> CaptionNetwork:
        return CaptionNetwork(architecture, self.spec, seed)

    def estimate_weight_count(self, architecture: Architecture) -> int:
        size, word_count = self.spec.decoder_size, len(self.spec.words)
        decoder_weight_count = size * (2 * word_count + _SQUARE_MATRIX_COUNT * size)
        return super().estimate_weight_count(architecture) + decoder_weight_count

    def list_warnings(self, model: CaptionNetwork) -> list[str]:
        warnings = []
        rows, columns = model.encoder.grid
        if rows * columns < _MIN_GRID_POSITIONS:
            warnings.append(
                f"The encoder's feature map is {rows}x{columns}, so attention has fewer than "
                f"{_MIN_GRID_POSITIONS} positions to select from. Pass a larger --image-size."
            )
        if self.spec.max_words > MAX_CAPTION_WORDS:
            warnings.append(
                f"Training uses only the first {MAX_CAPTION_WORDS} words of each caption."
            )
        return warnings

    def create_training_module(
        self, model: CaptionNetwork, setup: TrainingSetup
    ) -> CaptioningModule:
        if not self.spec.fine_tune:
            pixels = setup.train_examples.pixels  # the file holds the validation images too
            assert isinstance(pixels, PixelFile)
            maps = cache_feature_maps(
                model.encoder,
                setup.architecture,
                pixels,
                setup.device,
                setup.guard,
                setup.on_progress,
            )
            setup = replace(
                setup,
                train_examples=replace(setup.train_examples, pixels=maps),
                val_examples=replace(setup.val_examples, pixels=maps),
            )
        return CaptioningModule(model, self.spec, setup)

    def list_export_graphs(self, model: CaptionNetwork) -> list[GraphSpec]:
        beam, size = self.spec.beam, self.spec.decoder_size
        state = np.zeros((beam, size), np.float32)
        features = np.zeros((1, math.prod(model.encoder.grid), size), np.float32)
        encoder = GraphSpec(
            name="encoder",
            module=model,
            inputs={"input": np.zeros((1, 3, *model.input_size), np.float32)},
            output_names=ENCODER_OUTPUTS,
            parameter_count=_count_parameters(model.encoder) + _count_parameters(model.head),
        )
        decoder = GraphSpec(
            name="decoder",
            module=model.decoder,
            inputs={
                "word": np.zeros(beam, np.int32),
                "hidden": state,
                "cell": state,
                "features": features,
                "keys": features,
            },
            output_names=STEP_OUTPUTS,
            parameter_count=_count_parameters(model.decoder),
            calls_per_image=self.spec.estimate_decoder_calls(),
        )
        return [encoder, decoder]

    def create_bundle_assets(
        self, model: CaptionNetwork, classes: list[str], precision: Precision, max_batch: int
    ) -> BundleAssets:
        words = self.spec.words
        manifest = {
            "words": len(words),
            "grid": list(model.encoder.grid),
            "most_words": self.spec.max_words,
            "beam": self.spec.beam,
        }
        return BundleAssets(
            manifest, {"words.txt": "".join(f"{word}\n" for word in words).encode()}
        )

    def create_batched_predictor(
        self, model: CaptionNetwork, device: str, guard: MemoryGuard
    ) -> TorchCaptioner:
        return TorchCaptioner(model, self.spec, device, guard)


def _count_parameters(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())
