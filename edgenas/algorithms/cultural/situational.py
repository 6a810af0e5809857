"""Situational knowledge: the Pareto archive."""

import heapq

import numpy as np

from edgenas.algorithms.cultural.acceptance import find_pareto_front
from edgenas.algorithms.cultural.problem import Generation, Individual, Problem, select_by_rank
from edgenas.core.records import Genotype

_CROSSOVER_PROBABILITY = 0.4
_ELITE_COUNT = 6


class Situational:
    """Maintains the Pareto archive, and generates offspring from its members."""

    def __init__(self, problem: Problem) -> None:
        self._problem = problem
        self.archive: list[Individual] = []
        """The front within `max_latency_ms`, fastest first, or else only the fastest individual."""

    def update(self, generation: Generation) -> None:
        individuals, max_ms = generation.individuals, generation.max_latency_ms
        front = find_pareto_front(individuals)
        self.archive = [member for member in front if member.latency_ms <= max_ms] or front[:1]
        self._generation = generation
        # Use several elites: one fast outlier does not show that the rest of a budget is useless.
        feasible = [member for member in individuals if member.latency_ms <= max_ms] or self.archive
        elites = heapq.nsmallest(_ELITE_COUNT, feasible, key=lambda member: member.error)
        self.max_elite_latency_ms = max(elite.latency_ms for elite in elites)
        """The highest latency among the `_ELITE_COUNT` most accurate feasible individuals."""

    def propose(self, count: int, rng: np.random.Generator) -> list[Genotype]:
        """Return mutants of archive members, and their crossovers with the population's best."""
        return [self._generate_child(rng) for _ in range(count)]

    def _generate_child(self, rng: np.random.Generator) -> Genotype:
        if self._generation.has_budget:
            parent = select_by_rank(self.archive[::-1], rng).genotype
        else:
            parent = self.archive[rng.integers(len(self.archive))].genotype
        if rng.random() < _CROSSOVER_PROBABILITY:
            second_parent = select_by_rank(self._generation.population, rng).genotype
            child = self._problem.crossover(parent, second_parent, rng)
            if child not in (parent, second_parent):
                return child
        return self._problem.mutate_genes(parent, rng)
