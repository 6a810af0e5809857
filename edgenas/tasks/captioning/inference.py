"""Generating captions in PyTorch, with the same beam search as a bundle's runner."""

import math

import numpy as np
import torch

from edgenas.data.loader import to_network_input
from edgenas.device.guard import MemoryGuard
from edgenas.runner.predictors.beam_search import Decoding
from edgenas.runner.predictors.captioner import BaseCaptioner
from edgenas.tasks.captioning.feature_cache import prepare_encoder
from edgenas.tasks.captioning.model import CaptionNetwork, Decoder, EncoderOutputs
from edgenas.tasks.captioning.spec import CaptioningSpec

# A step holds about four float32 copies of the keys and of the word probabilities.
_BYTES_PER_STEP_VALUE = 4 * 4


def create_decoding(decoder: Decoder, encoder_outputs: EncoderOutputs, beam_width: int) -> Decoding:
    """Return the step function and the initial state of a beam search over `decoder`."""
    features, keys, hidden, cell = encoder_outputs
    features, keys = (tensor.repeat_interleave(beam_width, dim=0) for tensor in (features, keys))

    @torch.no_grad()
    def run_step(*inputs: np.ndarray) -> list[np.ndarray]:
        tensors = (torch.from_numpy(array).to(keys.device) for array in inputs)
        return [output.cpu().numpy() for output in decoder(*tensors, features, keys)]

    return Decoding(run_step, hidden.cpu().numpy(), cell.cpu().numpy())


class TorchCaptioner(BaseCaptioner):
    """Captions several images at once. It moves `network` to `device`, in evaluation mode."""

    def __init__(
        self, network: CaptionNetwork, spec: CaptioningSpec, device: str, guard: MemoryGuard
    ) -> None:
        self._network, self._device = network.eval().to(device), device
        self.words, self.max_words, self.beam = spec.words, spec.max_words, spec.beam
        self.input_size, self.grid = network.input_size, network.encoder.grid
        step_value_count = math.prod(self.grid) * spec.decoder_size + len(spec.words)
        beam_bytes = spec.beam * _BYTES_PER_STEP_VALUE * step_value_count
        self.group_size = prepare_encoder(network.encoder, device, guard, beam_bytes)

    @torch.no_grad()
    def start_decoding(self, pixels: np.ndarray, beam_width: int) -> Decoding:
        images = to_network_input(torch.from_numpy(pixels.copy()).to(self._device))
        return create_decoding(self._network.decoder, self._network(images), beam_width)
