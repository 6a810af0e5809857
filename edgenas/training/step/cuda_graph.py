"""Runs a whole training step as one CUDA graph, since kernel launches dominate small networks."""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

# Lazy initialization in cuDNN, cuBLAS and the optimizers must finish before a capture.
_WARMUP_STEP_COUNT = 3


class GraphedUpdate:
    """Runs the first updates eagerly, then captures one update and replays it.

    All batches must have the same shapes. Any other value that changes between steps, such as the
    learning rate, must be a tensor that is modified in place.
    """

    def __init__(
        self,
        update: Callable[[Sequence[Tensor]], Tensor],
        optimizers: Sequence[torch.optim.Optimizer],
    ) -> None:
        self._update, self._optimizers = update, optimizers
        self._eager_step_count = 0
        self._graph: torch.cuda.CUDAGraph | None = None

    def __call__(self, batch: Sequence[Tensor]) -> Tensor:
        """Apply one update and return its loss."""
        if self._eager_step_count < _WARMUP_STEP_COUNT:
            self._eager_step_count += 1
            return self._run_on_capture_stream(batch)
        if self._graph is None:
            self._graph = self._capture_graph(batch)
        for static_tensor, tensor in zip(self._static_batch, batch, strict=True):
            static_tensor.copy_(tensor)
        self._graph.replay()
        return self._static_loss.clone()

    def _run_on_capture_stream(self, batch: Sequence[Tensor]) -> Tensor:
        main_stream, capture_stream = torch.cuda.current_stream(), _get_capture_stream()
        capture_stream.wait_stream(main_stream)
        try:
            with torch.cuda.stream(capture_stream):
                return self._update(batch)
        finally:
            main_stream.wait_stream(capture_stream)

    def _capture_graph(self, batch: Sequence[Tensor]) -> torch.cuda.CUDAGraph:
        """Record an update. A capture runs no kernels, so the caller must replay the graph."""
        self._static_batch = [tensor.clone() for tensor in batch]
        graph = torch.cuda.CUDAGraph()
        # A fused optimizer is always capturable, but warns if the flag is set outside a capture.
        fused_groups = [
            group
            for optimizer in self._optimizers
            for group in optimizer.param_groups
            if group.get("fused")
        ]
        for group in fused_groups:
            group["capturable"] = True
        try:
            with torch.cuda.graph(graph, stream=_get_capture_stream()):
                self._static_loss = self._update(self._static_batch)
        finally:
            for group in fused_groups:
                group["capturable"] = False
        return graph


@functools.cache
def _get_capture_stream() -> torch.cuda.Stream:
    """Return the stream for all graphs. Each stream has its own cache and cuBLAS workspace."""
    return torch.cuda.Stream()
