"""The networks inside one supernet, as genes: each selects a source and an op for a node input."""

import bisect
import math
from collections import Counter
from collections.abc import Sequence

import numpy as np
from scipy.special import softmax

from edgenas.core.records import Architecture, Gene, Genotype
from edgenas.spaces.base import HEAD_KEY, remove_head
from edgenas.spaces.darts.cells import EDGES_PER_NODE, INPUT_STATES, Wire
from edgenas.spaces.darts.costs import WORK_FAMILIES, estimate_network_work, estimate_op_work
from edgenas.spaces.darts.layout import NONE, OPS, Layout, list_edges
from edgenas.spaces.darts.spec import DartsSpec

# Mixing weights stay almost uniform, so only their order is informative. An op whose logit is one
# standard deviation higher is this many times more probable.
_ODDS_PER_STD = math.e**2
_OP_PREFIXES_FASTEST_FIRST = ("skip", "max", "avg", "dil_conv_3", "dil", "sep_conv_3", "sep")


class DartsSpace:
    """Implements `Space` for the sub-networks of a supernet with `layout` and `logits`."""

    work_families: Sequence[str] = WORK_FAMILIES

    def __init__(
        self, layout: Layout, logits: np.ndarray, seed_architecture: Architecture | None = None
    ) -> None:
        """The space includes `seed_architecture`, even if that network has pruned ops."""
        self._layout, edges = layout, list_edges(layout.nodes)
        live = layout.get_selectable_ops()
        seed_wires = self._list_wires(seed_architecture) if seed_architecture else None
        scaled_logits = logits * math.log(_ODDS_PER_STD) / (logits[live].std() or 1.0)
        self._wires: list[list[Wire]] = []
        genes, preferences = list[Gene](), list[np.ndarray]()
        for cell_index, plan in enumerate(layout.cells):
            for node in range(INPUT_STATES, INPUT_STATES + layout.nodes):
                node_seed_wires = seed_wires[len(genes) :][:EDGES_PER_NODE] if seed_wires else ()
                options = {
                    (OPS[op], source): scaled_logits[plan.table, edge, op]
                    for edge, (target, source) in enumerate(edges)
                    for op in range(len(OPS))
                    if target == node
                    and (live[plan.table, edge, op] or (OPS[op], source) in node_seed_wires)
                }
                for slot in range(EDGES_PER_NODE):
                    self._wires.append(list(options))
                    name = f"cell{cell_index + 1}.node{node - INPUT_STATES + 1}.input{slot + 1}"
                    genes.append(Gene(name, len(options)))
                    preferences.append(softmax(list(options.values())))
        self.genes: Sequence[Gene] = genes
        self.value_probabilities: Sequence[np.ndarray] | None = preferences
        self._cumulative_probabilities = [
            probabilities[:-1].cumsum().tolist() for probabilities in preferences
        ]
        self._seed_genotype = seed_wires and tuple(map(list.index, self._wires, seed_wires))
        self._indices_by_probability = [
            np.argsort(-probabilities, kind="stable").tolist() for probabilities in preferences
        ]
        # A search needs thousands of workloads, so a workload is a sum of precomputed rows.
        shapes = [
            shape
            for shape in layout.list_cell_shapes()
            for _ in range(EDGES_PER_NODE * layout.nodes)
        ]
        rows = [
            [estimate_op_work(*wire, shape) for wire in wires]
            for wires, shape in zip(self._wires, shapes, strict=True)
        ]
        self._op_work, self._first_rows = np.vstack(rows), np.cumsum([0, *map(len, rows[:-1])])
        genotype = self.list_smallest_genotypes()[0]
        self._fixed_work = estimate_network_work(self.create_spec(genotype)) - self._sum_op_work(
            genotype
        )

    def canonicalize(self, genotype: Genotype) -> Genotype:
        """Give a node's two inputs different source states, in ascending order."""
        genes = list(genotype)
        for start in range(0, len(genes), EDGES_PER_NODE):
            wires, (first, second) = self._wires[start], genes[start : start + EDGES_PER_NODE]
            if wires[first][1] == wires[second][1]:
                others = (
                    index
                    for index in self._indices_by_probability[start]
                    if wires[index][1] != wires[first][1]
                )
                second = next(others)
            genes[start : start + EDGES_PER_NODE] = sorted((first, second))
        return tuple(genes)

    def sample_genotype(self, rng: np.random.Generator) -> Genotype:
        samples = rng.random(len(self.genes)).tolist()
        return self.canonicalize(tuple(map(bisect.bisect, self._cumulative_probabilities, samples)))

    def list_smallest_genotypes(self) -> list[Genotype]:
        genes: list[int] = []
        for wires in self._wires[::EDGES_PER_NODE]:
            first, *rest = sorted(wires, key=lambda wire: _get_speed_rank(wire[0]))
            second = next(wire for wire in rest if wire[1] != first[1])
            genes += map(wires.index, (first, second))
        return [self.canonicalize(tuple(genes))]

    def list_seed_genotypes(self) -> list[list[Genotype]]:
        return [[self._seed_genotype]] if self._seed_genotype else []

    def list_baseline_genotypes(self) -> list[list[Genotype]]:
        return []

    def compute_descriptors(self, genotype: Genotype) -> Sequence[float]:
        """Return the mean log probability, the fraction of edges from nodes, and op fractions."""
        assert self.value_probabilities is not None
        wires = self._decode_wires(genotype)
        pairs = zip(self.value_probabilities, genotype, strict=True)
        probabilities = [distribution[index] for distribution, index in pairs]
        counts = Counter(op for op, _ in wires)
        return (
            float(np.log(probabilities).mean()),
            sum(source >= INPUT_STATES for _, source in wires) / len(wires),
            *(counts[op] / len(wires) for op in OPS if op != OPS[NONE]),
        )

    def get_depth(self, genotype: Genotype) -> None:
        return None

    def get_workload(self, genotype: Genotype) -> Sequence[float]:
        return (self._fixed_work + self._sum_op_work(genotype)).tolist()

    def estimate_workload(self, architecture: Architecture) -> Sequence[float] | None:
        is_comparable = architecture.get("space") == "darts" and HEAD_KEY not in architecture
        return estimate_network_work(DartsSpec(**architecture)).tolist() if is_comparable else None

    def get_architecture(self, genotype: Genotype) -> Architecture:
        return self.create_spec(genotype).model_dump(mode="json")

    def create_path_mask(self, genotype: Genotype) -> np.ndarray:
        """Return the 0/1 weights, by mixture, edge and op, that select this sub-network."""
        layout = self._layout
        path, edges = np.zeros(np.shape(layout.live), np.float32), list_edges(layout.nodes)
        for gene_index, (op, source) in enumerate(self._decode_wires(genotype)):
            cell_index, node = divmod(gene_index // EDGES_PER_NODE, layout.nodes)
            edge = edges.index((INPUT_STATES + node, source))
            path[layout.cells[cell_index].table, edge, OPS.index(op)] = 1
        return path

    def _sum_op_work(self, genotype: Genotype) -> np.ndarray:
        return self._op_work[self._first_rows + genotype].sum(0)

    def _decode_wires(self, genotype: Genotype) -> list[Wire]:
        return [options[index] for options, index in zip(self._wires, genotype, strict=True)]

    def create_spec(self, genotype: Genotype) -> DartsSpec:
        wires = self._decode_wires(genotype)
        count = EDGES_PER_NODE * self._layout.nodes
        return self._layout.create_spec(
            [wires[start : start + count] for start in range(0, len(wires), count)]
        )

    @staticmethod
    def _list_wires(architecture: Architecture) -> list[Wire]:
        return [
            wire
            for plan in DartsSpec(**remove_head(architecture)).list_cell_plans()
            for wire in plan.edges
        ]


def _get_speed_rank(op: str) -> int:
    return next(
        rank for rank, prefix in enumerate(_OP_PREFIXES_FASTEST_FIRST) if op.startswith(prefix)
    )
