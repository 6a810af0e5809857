"""The teacher-forced loss."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from edgenas.runner.predictors.beam_search import END
from edgenas.tasks.captioning.model import Decoder, EncoderOutputs
from edgenas.tasks.captioning.vocabulary import PADDING


class CaptionLosses(NamedTuple):
    """The two terms of the loss in Show, Attend and Tell."""

    cross_entropy: Tensor
    """The sum over all tokens."""
    attention_penalty: Tensor
    """The mean squared difference between 1 and the total attention on a position."""


def compute_caption_losses(
    decoder: Decoder, encoder_outputs: EncoderOutputs, captions: Tensor, label_smoothing: float
) -> CaptionLosses:
    """Return the losses for `captions`, which are token IDs by image, caption and step."""
    tokens = captions.flatten(0, 1).long()
    rows = torch.arange(len(tokens), device=tokens.device)
    batch_sizes = [len(tokens)] * tokens.shape[1]
    # A CUDA graph needs fixed shapes. On the CPU, a caption leaves the batch when it ends.
    if not tokens.is_cuda:
        is_token = tokens != PADDING
        rows = is_token.sum(dim=1).argsort(descending=True, stable=True)
        batch_sizes = [count for count in is_token.sum(dim=0).tolist() if count]
    tokens_by_step = tokens[rows].T

    def pack_steps(table: Tensor) -> Tensor:
        return torch.cat([step[:count] for step, count in zip(table, batch_sizes, strict=False)])

    previous_tokens = functional.pad(tokens_by_step, (0, 0, 1, -1), value=END).clamp(min=END)
    image_indices = rows // captions.shape[1]
    outputs_by_caption = tuple(tensor.index_select(0, image_indices) for tensor in encoder_outputs)
    logits, attention = decoder.run_teacher_forced(
        pack_steps(previous_tokens), outputs_by_caption, batch_sizes
    )
    targets = pack_steps(tokens_by_step)
    cross_entropy = functional.cross_entropy(
        logits, targets, ignore_index=PADDING, reduction="sum", label_smoothing=label_smoothing
    )
    attention = attention.float() * (targets != PADDING)[:, None]
    coverage = attention.new_zeros(len(rows), attention.shape[1])
    coverage = coverage.index_add(0, pack_steps(rows.expand_as(tokens_by_step)), attention)
    return CaptionLosses(cross_entropy, (1 - coverage).square().mean())
