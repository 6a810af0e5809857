"""The torch modules of a derived network of cells."""

from collections import deque
from collections.abc import Iterator, Sequence
from itertools import accumulate

import torch
from torch import Tensor, nn

from edgenas.spaces.base import FeatureExtractor, format_stage_name
from edgenas.spaces.darts.cells import EDGES_PER_NODE, INPUT_STATES, CellPlan
from edgenas.spaces.darts.ops import build_adapter, build_op
from edgenas.spaces.darts.stems import STEMS

_AUXILIARY_CHANNELS = 128, 768
# Drop-path harms a short training, so it takes at least this many epochs to reach its full rate.
_MIN_RAMP_EPOCHS = 100


class Cell(nn.Module):
    """The module that a `CellPlan` describes."""

    def __init__(
        self, plan: CellPlan, channels_in: Sequence[int], channels: int, follows_reduction: bool
    ) -> None:
        super().__init__()
        self.plan = plan
        self.earlier = build_adapter(channels_in[0], channels, halves=follows_reduction)
        self.previous = build_adapter(channels_in[1], channels, halves=False)
        self.ops = nn.ModuleDict()
        for index, (op, source) in enumerate(plan.edges):
            stride = 2 if plan.reduces and source < INPUT_STATES else 1
            if (module := build_op(op, channels, stride)) is not None:
                self.ops[str(index)] = module

    def forward(self, earlier: Tensor, previous: Tensor, keep: Tensor | None = None) -> Tensor:
        """`keep` is drop-path's keep probability, per image and non-identity op."""
        states, inputs = [self.earlier(earlier), self.previous(previous)], []
        for index, (_, source) in enumerate(self.plan.edges):
            x = states[source]
            if str(index) in self.ops:
                x = self.ops[str(index)](x)
                x = x if keep is None else _drop_paths(x, keep)
            inputs.append(x)
            if len(inputs) == EDGES_PER_NODE:
                states.append(inputs[0] + inputs[1])
                inputs.clear()
        return torch.cat([states[node] for node in self.plan.concat], 1)


def _drop_paths(x: Tensor, keep: Tensor) -> Tensor:
    keep_mask = torch.rand((len(x), 1, 1, 1), device=x.device) < keep
    return x * (keep_mask / keep).to(x.dtype)


class CellStack(FeatureExtractor):
    """A stem and a sequence of cells. The first cell and each reduction cell begin a stage."""

    keep: Tensor

    def __init__(
        self, stem: str, channels: int, plans: Sequence[CellPlan], auxiliary: bool, drop_path: float
    ) -> None:
        stem_module = STEMS[stem](channels)
        stages: list[list[nn.Module]] = [[stem_module]]
        widths, strides = [stem_module.channels], [stem_module.stride]
        channels_in, follows_reduction = [stem_module.channels] * 2, stem_module.stride > 1
        for plan in plans:
            scale = 2 if plan.reduces else 1
            channels *= scale
            cell = Cell(plan, channels_in, channels, follows_reduction)
            channels_in = [channels_in[1], channels * len(plan.concat)]
            follows_reduction = plan.reduces
            if plan.reduces or len(stages) == 1:
                stages.append([])
                widths.append(0)
                strides.append(strides[-1] * scale)
            stages[-1].append(cell)
            widths[-1] = channels_in[1]
            if len(stages[-1]) == 1:
                auxiliary_cell, auxiliary_input_channels = cell, channels_in[1]
        named_stages = {format_stage_name(index): blocks for index, blocks in enumerate(stages)}
        super().__init__(named_stages, widths, strides)
        self._drop_path = drop_path
        self._auxiliary_block_index = self.blocks.index(auxiliary_cell)
        self._stage_ends = {count - 1 for count in accumulate(map(len, stages))}
        # A tensor, so that a CUDA graph sees updates.
        self.register_buffer("keep", torch.ones(()), persistent=False)
        if auxiliary:
            self.auxiliary = _build_auxiliary_layers(
                auxiliary_input_channels, ends_in_norm=stem == "cifar"
            )
            self.auxiliary_channels = _AUXILIARY_CHANNELS[-1]

    def forward(self, images: Tensor) -> Tensor:
        return deque(self._iterate_block_outputs(images), maxlen=1)[0]

    def compute_stage_outputs(self, images: Tensor) -> list[Tensor]:
        outputs = enumerate(self._iterate_block_outputs(images))
        return [output for index, output in outputs if index in self._stage_ends]

    def forward_with_auxiliary(self, images: Tensor) -> tuple[Tensor, Tensor]:
        for index, features in enumerate(self._iterate_block_outputs(images)):
            if index == self._auxiliary_block_index:
                auxiliary_input = features
        return features, self.auxiliary(auxiliary_input)

    def update_schedule(self, progress: float, epochs: float) -> None:
        self.keep.fill_(1 - self._drop_path * progress * min(epochs / _MIN_RAMP_EPOCHS, 1))

    def _iterate_block_outputs(self, images: Tensor) -> Iterator[Tensor]:
        keep = self.keep if self.training and self._drop_path else None
        earlier, previous = self.blocks[0](images)
        yield previous
        for cell in self.blocks[1:]:
            earlier, previous = previous, cell(earlier, previous, keep)
            yield previous


def _build_auxiliary_layers(channels: int, ends_in_norm: bool) -> nn.Sequential:
    """Build the paper's auxiliary layers, with an adaptive pool that suits any map size."""
    hidden_channels, output_channels = _AUXILIARY_CHANNELS
    return nn.Sequential(
        nn.ReLU(),
        nn.AdaptiveAvgPool2d(2),
        nn.Conv2d(channels, hidden_channels, 1, bias=False),
        nn.BatchNorm2d(hidden_channels),
        nn.ReLU(),
        nn.Conv2d(hidden_channels, output_channels, 2, bias=False),
        *([nn.BatchNorm2d(output_channels)] if ends_in_norm else []),
        nn.ReLU(),
    )
