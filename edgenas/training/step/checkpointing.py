"""Gradient checkpointing that is applied to a model's blocks without changing their classes."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

from torch import nn
from torch.utils.checkpoint import checkpoint


@contextmanager
def checkpoint_blocks(blocks: Sequence[nn.Module]) -> Iterator[None]:
    """Make each of `blocks` recompute its activations in the backward pass, within the context."""
    for block in blocks:
        block.forward = _wrap_forward(block, block.forward)
    try:
        yield
    finally:
        for block in blocks:
            del block.forward


@contextmanager
def preserve_buffers(root: nn.Module) -> Iterator[None]:
    """Swap in copies of all buffers, so that a forward pass leaves batch-norm statistics intact."""
    original_buffers = [
        (module, name, buffer)
        for module in root.modules()
        for name, buffer in module.named_buffers(recurse=False)
    ]
    try:
        for module, name, buffer in original_buffers:
            setattr(module, name, buffer.clone())
        yield
    finally:
        for module, name, buffer in original_buffers:
            setattr(module, name, buffer)


def _wrap_forward(block: nn.Module, forward: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *inputs: checkpoint(
        forward,
        *inputs,
        use_reentrant=False,
        context_fn=lambda: (nullcontext(), preserve_buffers(block)),
    )
