"""The supernet cell, in which every edge is a weighted sum of its unpruned ops."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from edgenas.spaces.darts.batched_ops import BatchedConv, BatchedReduce, SharedPool
from edgenas.spaces.darts.cells import INPUT_STATES
from edgenas.spaces.darts.layout import NONE, OPS, list_edges
from edgenas.spaces.darts.ops import build_adapter


class Route(NamedTuple):
    """One op, batched over the edges from one state on which the op is unpruned."""

    op: int
    edges: tuple[int, ...]
    module: nn.Module


class MixedCell(nn.Module):
    """A cell with the ops that `live` marks, indexed by edge and op."""

    def __init__(
        self,
        live: Sequence[Sequence[bool]],
        nodes: int,
        channels_in: Sequence[int],
        channels: int,
        reduces: bool,
        follows_reduction: bool,
    ) -> None:
        super().__init__()
        self.edges = list_edges(nodes)
        self.earlier = build_adapter(channels_in[0], channels, follows_reduction, affine=False)
        self.previous = build_adapter(channels_in[1], channels, False, affine=False)
        self.routes: list[list[Route]] = []
        """Indexed by source state."""
        for source in range(INPUT_STATES + nodes - 1):
            stride = 2 if reduces and source < INPUT_STATES else 1
            outgoing = [index for index, edge in enumerate(self.edges) if edge[1] == source]
            edges_by_op = (
                (op, tuple(edge for edge in outgoing if live[edge][op])) for op in range(len(OPS))
            )
            self.routes.append(
                [
                    Route(op, edges, _build_batched_op(OPS[op], len(edges), channels, stride))
                    for op, edges in edges_by_op
                    if edges and op != NONE
                ]
            )
        self.fans = nn.ModuleList(route.module for routes in self.routes for route in routes)

    def forward(
        self, earlier: Tensor, previous: Tensor, mixture: Tensor, skip_keep: Tensor | None = None
    ) -> Tensor:
        """`skip_keep` is the keep probability of dropout on identity ops. None disables dropout."""
        states = {0: self.earlier(earlier), 1: self.previous(previous)}
        weights = mixture.flatten().unbind()  # one autograd node instead of one per weight
        for source, routes in enumerate(self.routes):
            for edge, x, weight in _iterate_edge_outputs(
                states[source], routes, weights, skip_keep
            ):
                node = self.edges[edge][0]
                if node not in states:
                    states[node] = x.clone() if weight is None else x * weight
                elif weight is None:
                    states[node].add_(x)
                else:
                    states[node].addcmul_(x, weight)
        nodes = [states[node] for node in range(INPUT_STATES, len(states))]
        if all(state.requires_grad and _is_slow_when_sliced(state) for state in nodes):
            nodes = [state.view_as(state) for state in nodes]
            for state in nodes:
                state.register_hook(_make_contiguous)
        return torch.cat(nodes, dim=1)


def _is_slow_when_sliced(x: Tensor) -> bool:
    """Return whether a channel slice of `x` should be copied before arithmetic.

    A CPU does not vectorize arithmetic on short runs of 16-bit values, but copies them quickly.
    """
    return x.is_cpu and x.element_size() == 2


def _make_contiguous(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last) if _is_slow_when_sliced(x) else x


def _iterate_edge_outputs(
    state: Tensor, routes: Sequence[Route], all_weights: Sequence[Tensor], skip_keep: Tensor | None
) -> Iterator[tuple[int, Tensor, Tensor | None]]:
    """Yield an edge index, a term of its output, and the weight, or None if already applied."""
    activated, copies = None, dict[tuple[int, int], Tensor]()
    sums: dict[tuple[int, ...], Tensor] = {}
    for op, edges, module in routes:
        weights, count = [all_weights[edge * len(OPS) + op] for edge in edges], len(edges)
        if isinstance(module, BatchedConv):
            activated, step = state.relu() if activated is None else activated, module.input_step
            if (count, step) not in copies:
                x = activated[..., ::step, ::step] if step > 1 else activated
                copies[count, step] = torch.cat([x] * count, dim=1) if count * step > 1 else x
            y = module(copies[count, step], torch.stack(weights))
            sums[edges] = sums[edges].add_(y) if edges in sums else y
            continue
        outputs = module(state) if isinstance(module, BatchedReduce) else [module(state)] * count
        if skip_keep is not None and isinstance(module, nn.Identity):
            outputs = [x * (torch.rand_like(x) < skip_keep) / skip_keep for x in outputs]
        yield from zip(edges, outputs, weights, strict=True)
    for edges, y in sums.items():
        for edge, x in zip(edges, y.chunk(len(edges), dim=1), strict=True):
            yield edge, _make_contiguous(x), None


def _build_batched_op(op: str, edge_count: int, channels: int, stride: int) -> nn.Module:
    if op == "skip_connect":
        return nn.Identity() if stride == 1 else BatchedReduce(edge_count, channels)
    return (
        SharedPool(op, channels, stride)
        if "pool" in op
        else BatchedConv(op, edge_count, channels, stride)
    )
