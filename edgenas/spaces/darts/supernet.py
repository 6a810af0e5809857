"""The network of mixed cells, with its mixing weights."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from edgenas.core.records import ImageSize
from edgenas.spaces.base import FeatureExtractor
from edgenas.spaces.darts.layout import Layout
from edgenas.spaces.darts.mixed_cell import MixedCell
from edgenas.spaces.darts.stems import STEMS, select_stem

_INITIAL_LOGIT_STD = 1e-3


class Supernet(FeatureExtractor):
    """A stem and mixed cells, with the logits of the mixing weights."""

    live: Tensor
    # Tensors, so that a CUDA graph sees updates.
    fade: Tensor
    """The weight, from 0 to 1, of an inserted cell's output against the path that bypasses it."""
    skip_keep: Tensor
    path: Tensor
    """Replaces the mixing weights, unless it is all zeros."""

    def __init__(self, layout: Layout) -> None:
        stem = STEMS[select_stem(layout.input_size)](layout.channels)
        cells, channels, stride = [], layout.channels, stem.stride
        channels_in, follows_reduction = [stem.channels] * 2, stem.stride > 1
        for plan in layout.cells:
            if plan.reduces:
                channels, stride = 2 * channels, 2 * stride
            shape = layout.nodes, channels_in, channels, plan.reduces, follows_reduction
            cells.append(MixedCell(layout.live[plan.table], *shape))
            channels_in, follows_reduction = [channels_in[1], layout.nodes * channels], plan.reduces
        stages: dict[str, list[nn.Module]] = {"stem": [stem], "cells": [*cells]}
        super().__init__(stages, [stem.channels, channels_in[1]], [stem.stride, stride])
        self.layout = layout
        self.mixed_cells: Sequence[MixedCell] = cells
        self.register_buffer("live", torch.tensor(layout.live), persistent=False)
        self.register_buffer("fade", torch.ones(()), persistent=False)
        self.register_buffer("skip_keep", torch.ones(()), persistent=False)
        self.register_buffer("path", torch.zeros(self.live.shape), persistent=False)
        logit_std = 0 if layout.rewards else _INITIAL_LOGIT_STD
        self.logits = nn.Parameter(logit_std * torch.randn(self.live.shape))

    def compute_mixtures(self) -> Tensor:
        """Return the mixing weights, indexed by mixture, edge and op."""
        weights = self.logits.masked_fill(~self.live, -torch.inf).softmax(dim=-1)
        if self.layout.rewards:
            return weights.detach() + (self.logits - self.logits.detach())
        return weights

    def forward(self, images: Tensor) -> Tensor:
        mixtures = torch.where(self.path.any(), self.path, self.compute_mixtures()).unbind()
        skip_keep = self.skip_keep if self.training and self.layout.drops_skips else None
        earlier, previous = self.blocks[0](images)
        for plan, cell in zip(self.layout.cells, self.mixed_cells, strict=True):
            outputs = previous, cell(earlier, previous, mixtures[plan.table], skip_keep)
            if plan.is_fading_in:
                fade = self.fade.to(previous.dtype)
                outputs = earlier.lerp(outputs[0], fade), previous.lerp(outputs[1], fade)
            earlier, previous = outputs
        return previous


class SupernetPlan(NamedTuple):
    """Implements `Buildable` for a supernet."""

    layout: Layout

    @property
    def input_size(self) -> ImageSize:
        return self.layout.input_size

    def build(self) -> Supernet:
        return Supernet(self.layout)
