"""Topographic knowledge: a partition of the latency axis, which locates gaps in the front."""

from dataclasses import dataclass

import numpy as np

from edgenas.algorithms.cultural.domain import Domain
from edgenas.algorithms.cultural.problem import Generation, Individual, Problem
from edgenas.core.records import Genotype

_REGION_COUNT = 8
_MARGIN_FACTOR = 1.15
_PARENT_COUNT = 3


@dataclass
class Region:
    """A latency interval, with the number of individuals in it and the most accurate of them."""

    min_ms: float
    max_ms: float
    count: int = 0
    best: Individual | None = None


class Topographic:
    """Generates offspring for the latency regions that have the fewest individuals."""

    def __init__(self, problem: Problem, domain: Domain) -> None:
        self._problem = problem
        self._domain = domain
        self.regions: list[Region] = []

    def update(self, generation: Generation) -> None:
        individuals = generation.individuals
        latencies_ms = np.array([individual.latency_ms for individual in individuals])
        # The regions extend past both ends of the front, so that the front can grow.
        most_accurate = min(individuals, key=lambda individual: individual.error)
        max_ms = most_accurate.latency_ms * _MARGIN_FACTOR
        if generation.has_budget or max_ms > generation.max_latency_ms:
            max_ms = generation.max_latency_ms
        min_ms = min(latencies_ms.min(), max_ms) / _MARGIN_FACTOR
        edges_ms = np.geomspace(min_ms, max_ms, _REGION_COUNT + 1)
        self.regions = [Region(*edges_ms[i : i + 2]) for i in range(_REGION_COUNT)]
        indices = np.clip(np.searchsorted(edges_ms, latencies_ms) - 1, 0, _REGION_COUNT - 1)
        for index, individual in zip(indices, individuals, strict=True):
            region = self.regions[index]
            region.count += 1
            if region.best is None or individual.error < region.best.error:
                region.best = individual
        weights = np.array([1 / (1 + region.count) for region in self.regions])
        if generation.has_budget:
            weights *= (edges_ms[1:] / max_ms) ** 4
        self._probabilities = weights / weights.sum()

    def propose(self, count: int, rng: np.random.Generator) -> list[Genotype]:
        """Return offspring for one sparse region, from the best individuals in and near it."""
        target_index = rng.choice(_REGION_COUNT, p=self._probabilities)
        by_distance = np.argsort(np.abs(np.arange(_REGION_COUNT) - target_index), kind="stable")
        elites = (self.regions[index].best for index in by_distance)
        parents = [elite.genotype for elite in elites if elite is not None][:_PARENT_COUNT]
        offspring = []
        for first, second in rng.integers(len(parents), size=(count // 2, 2)):
            child = self._problem.crossover(parents[first], parents[second], rng)
            offspring.append(self._problem.mutate_genes(child, rng) if child in parents else child)
        region = self.regions[target_index]
        return self._domain.repair_latency(offspring, region.min_ms, region.max_ms, rng)
