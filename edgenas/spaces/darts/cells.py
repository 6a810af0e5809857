"""The ops and connections of a cell."""

from typing import Literal

from pydantic import Field, model_validator

from edgenas.core.records import Record

Op = Literal[
    "max_pool_3x3",
    "avg_pool_3x3",
    "skip_connect",
    "sep_conv_3x3",
    "sep_conv_5x5",
    "dil_conv_3x3",
    "dil_conv_5x5",
    # Only the published NASNet and AmoebaNet cells have these.
    "sep_conv_7x7",
    "conv_7x1_1x7",
]
Wire = tuple[str, int]
"""An op and its source state."""
INPUT_STATES = EDGES_PER_NODE = 2
_MAX_NODE_COUNT = 8


class Wiring(Record):
    """States 0 and 1 are the cell's inputs. Each later state, a node, is the sum of two edges."""

    edges: tuple[tuple[Op, int], ...] = Field(min_length=2, max_length=2 * _MAX_NODE_COUNT)
    """Each edge's op and source state, node by node."""
    concat: tuple[int, ...] = Field(min_length=1)
    """The nodes that are concatenated into the output."""

    @model_validator(mode="after")
    def _validate_connections(self) -> "Wiring":
        if len(self.edges) % EDGES_PER_NODE:
            raise ValueError(f"each node takes 2 edges, but the edge count is {len(self.edges)}")
        for index, (op, source) in enumerate(self.edges):
            node = INPUT_STATES + index // EDGES_PER_NODE
            if not 0 <= source < node:
                raise ValueError(f"{op} cannot feed node {node} from state {source}")
        nodes = range(INPUT_STATES, node + 1)
        if len(set(self.concat) & set(nodes)) < len(self.concat):
            raise ValueError(f"concat must name distinct nodes from {nodes[0]} to {nodes[-1]}")
        if unused := set(range(node + 1)) - {*self.concat, *(source for _, source in self.edges)}:
            raise ValueError(f"state {min(unused)} is unused; add it to an edge or to concat")
        return self


class CellPlan(Wiring):
    """One cell of a network."""

    reduces: bool = False
    """Whether the cell halves the feature map and doubles the channels."""


def get_reduction_indices(cell_count: int) -> set[int]:
    """Return the indices of the reduction cells, at one third and two thirds of the depth."""
    return {cell_count // 3, 2 * cell_count // 3}


def create_shared_plans(normal: Wiring, reduce: Wiring, cell_count: int) -> tuple[CellPlan, ...]:
    """Return the plans of `cell_count` cells that share the wirings `normal` and `reduce`."""
    normal_plan = CellPlan(**dict(normal))
    reduction_plan = CellPlan(**dict(reduce), reduces=True)
    indices = get_reduction_indices(cell_count)
    return tuple(reduction_plan if index in indices else normal_plan for index in range(cell_count))
