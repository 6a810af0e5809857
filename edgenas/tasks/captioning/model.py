"""The captioner's layers. `CaptionNetwork` and its `decoder` are the two exported graphs."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from edgenas.core.records import Architecture
from edgenas.spaces.backbone import Backbone
from edgenas.spaces.base import Normalize
from edgenas.tasks.captioning.spec import CaptioningSpec
from edgenas.training.model import TaskModel

_OUTPUT_DROPOUT, _INPUT_DROPOUT = 0.4, 0.3
_MAX_GRID_SIDE = 14  # as in the paper
_EMBEDDING_STD = 0.3

EncoderOutputs = tuple[Tensor, ...]
"""The features and attention keys, by image and position; and the initial hidden and cell state."""


class StepOutputs(NamedTuple):
    """The result of one LSTM step, with a row for each caption."""

    output: Tensor
    attention: Tensor
    hidden: Tensor
    cell: Tensor


class Head(nn.Module):
    """Computes from a feature map everything that the decoder needs once per image."""

    def __init__(self, channels: int, size: int) -> None:
        super().__init__()
        self.standardise = Normalize(channels)
        self.project = nn.Sequential(
            nn.Dropout(_INPUT_DROPOUT), nn.Conv2d(channels, size, 1), nn.ReLU()
        )
        self.key = nn.Conv2d(size, size, 1)
        self.mean = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())
        self.first_hidden, self.first_cell = nn.Linear(size, size), nn.Linear(size, size)

    def forward(self, maps: Tensor) -> EncoderOutputs:
        features = self.project(self.standardise(maps))
        sequences = [tensor.flatten(2).transpose(1, 2) for tensor in (features, self.key(features))]
        mean = self.mean(features)
        return *sequences, self.first_hidden(mean), self.first_cell(mean)


class Decoder(nn.Module):
    """An LSTM with additive attention.

    The LSTM's input weights are split by source. So training projects the words of all steps at
    once, and one product with the hidden state gives the query, the context gate and the gates.
    """

    def __init__(self, word_count: int, size: int) -> None:
        super().__init__()
        self._size = size
        self.embed = nn.Sequential(nn.Embedding(word_count, size), nn.Dropout(_INPUT_DROPOUT))
        self.from_word = nn.Linear(size, 4 * size)
        self.from_hidden = nn.Linear(size, 6 * size)
        self.from_context = nn.Linear(size, 4 * size, bias=False)
        self.relevance = nn.Parameter(torch.randn(size, 1) / size**0.5)
        self.predict = nn.Sequential(nn.Dropout(_OUTPUT_DROPOUT), nn.Linear(size, word_count))
        nn.init.normal_(self.embed[0].weight, std=_EMBEDDING_STD)  # type: ignore[arg-type]

    def forward(
        self, word: Tensor, hidden: Tensor, cell: Tensor, features: Tensor, keys: Tensor
    ) -> tuple[Tensor, ...]:
        """Return one step's log-probabilities, attention, hidden state and cell state.

        All rows may share one image's `features` and `keys`.
        """
        step = self._run_step(self.from_word(self.embed(word)), hidden, cell, features, keys)
        return self.predict(step.output).log_softmax(1), step.attention, step.hidden, step.cell

    def run_teacher_forced(
        self, previous_words: Tensor, encoder_outputs: EncoderOutputs, batch_sizes: list[int]
    ) -> tuple[Tensor, Tensor]:
        """Return the logits and the attention for each of `previous_words`.

        The words are packed as in a PackedSequence: step `i` has the first `batch_sizes[i]`
        captions. `encoder_outputs` has a row for each caption.
        """
        features, keys, hidden, cell = encoder_outputs
        cell = cell.float()  # it accumulates over the steps, so it needs full precision
        outputs, attentions = [], []
        for word_gates in self.from_word(self.embed(previous_words)).split(batch_sizes):
            if (count := len(word_gates)) < len(hidden):
                features, keys, hidden, cell = (x[:count] for x in (features, keys, hidden, cell))
            output, attention, hidden, cell = self._run_step(
                word_gates, hidden, cell, features, keys
            )
            outputs.append(output)
            attentions.append(attention)
        return self.predict(torch.cat(outputs)), torch.cat(attentions)

    def _run_step(
        self, word_gates: Tensor, hidden: Tensor, cell: Tensor, features: Tensor, keys: Tensor
    ) -> StepOutputs:
        size = self._size
        query, context_gate, hidden_gates = self.from_hidden(hidden).split(
            [size, size, 4 * size], 1
        )
        attention = ((keys + query.unsqueeze(1)).relu_() @ self.relevance).flatten(1).softmax(1)
        context = context_gate.sigmoid() * (attention.unsqueeze(1) @ features).flatten(1)
        gates = word_gates + hidden_gates + self.from_context(context)
        input_gate, forget_gate, cell_gate, output_gate = gates.split([size] * 4, 1)
        cell = forget_gate.sigmoid() * cell + input_gate.sigmoid() * cell_gate.tanh()
        hidden = output_gate.sigmoid() * cell.tanh()
        return StepOutputs(hidden + context, attention, hidden, cell)


class Encoder(Backbone):
    """A backbone whose feature map is pooled to `grid`, since every word attends to all of it."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__(architecture)
        with torch.no_grad():  # an empty batch gives the shape at no cost
            map_size = self.features.eval()(torch.empty(0, 3, *self.input_size)).shape[2:]
        stride = math.ceil(max(map_size) / _MAX_GRID_SIDE)
        # Runtimes disagree on whether a partial window's overhang is padding, so none is counted.
        pool = nn.AvgPool2d(stride, ceil_mode=True, count_include_pad=False)
        self.pool = nn.Sequential(pool) if stride > 1 else nn.Sequential()
        self.grid = math.ceil(map_size[0] / stride), math.ceil(map_size[1] / stride)

    def forward(self, images: Tensor) -> Tensor:
        return self.pool(super().forward(images))


class CaptionNetwork(TaskModel):
    """The whole captioner. `forward` runs the encoder and the head, and not the decoder."""

    def __init__(self, architecture: Architecture, spec: CaptioningSpec, seed: int = 0) -> None:
        super().__init__()
        with torch.random.fork_rng(devices=[]):  # preserve the caller's random state
            torch.default_generator.manual_seed(seed)
            self.encoder = Encoder(architecture)
            self.head = Head(self.encoder.channels[-1], spec.decoder_size)
            self.decoder = Decoder(len(spec.words), spec.decoder_size)
        self.input_size = self.encoder.input_size

    def forward(self, images: Tensor) -> EncoderOutputs:
        return self.head(self.encoder(images))

    def get_image_model(self) -> Encoder:
        return self.encoder

    def load_backbone_weights(self, weights: bytes) -> None:
        self.encoder.load_weights(weights)
