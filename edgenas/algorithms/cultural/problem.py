"""The definition of a search problem, its genetic operators, and the population's types."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from edgenas.core.records import Gene, Genotype

_MAX_MUTATION_ATTEMPTS = 20


@dataclass(frozen=True)
class Problem:
    """A discrete search space, with sampling, mutation and crossover."""

    genes: Sequence[Gene]
    canonicalize: Callable[[Genotype], Genotype] = tuple
    """Maps equivalent genotypes to one representative."""
    describe: Callable[[Genotype], Sequence[float]] | None = None
    """Returns a genotype's descriptors: cheap features for the surrogate models."""
    prior: Callable[[np.random.Generator], Genotype] | None = None
    """Samples a plausible genotype. None means the uniform distribution."""
    preferences: Sequence[np.ndarray] | None = None
    """For each gene, the probability of mutating to each value, such as a supernet's weights."""

    def sample_genotype(self, rng: np.random.Generator) -> Genotype:
        return self.prior(rng) if self.prior else self.sample_uniform_genotype(rng)

    def sample_uniform_genotype(self, rng: np.random.Generator) -> Genotype:
        return self.canonicalize(tuple(rng.integers([gene.size for gene in self.genes]).tolist()))

    def mutate_gene(self, genotype: Genotype, rng: np.random.Generator) -> Genotype:
        """Return `genotype` with one active gene mutated, or unchanged if all attempts fail."""
        for _ in range(_MAX_MUTATION_ATTEMPTS):
            index = int(rng.random() * len(genotype))
            gene, value = self.genes[index], genotype[index]
            if self.preferences is not None:
                value = int(rng.choice(gene.size, p=self.preferences[index]))
            elif gene.ordered:
                distance = int(rng.geometric(min(1, 0.1 + 7 / gene.size)))
                delta = distance if rng.random() < 0.5 else -distance
                value = min(max(value + delta, 0), gene.size - 1)
            else:
                value = int(rng.random() * gene.size)
            child = self.canonicalize((*genotype[:index], value, *genotype[index + 1 :]))
            if child != genotype:
                return child
        return genotype

    def mutate_genes(self, genotype: Genotype, rng: np.random.Generator) -> Genotype:
        """Apply one or more mutations: more to a longer genotype, where each has less effect."""
        for _ in range(rng.geometric(min(0.75, 10 / len(genotype)))):
            genotype = self.mutate_gene(genotype, rng)
        return genotype

    def crossover(self, first: Genotype, second: Genotype, rng: np.random.Generator) -> Genotype:
        """Return the uniform crossover of two genotypes."""
        genes = np.where(rng.random(len(first)) < 0.5, first, second)
        return self.canonicalize(tuple(genes.tolist()))


class Individual(NamedTuple):
    """An evaluated genotype with its two objectives."""

    genotype: Genotype
    error: float
    latency_ms: float


@dataclass(frozen=True)
class Generation:
    """The search state from which the knowledge sources are updated."""

    individuals: list[Individual]
    """All evaluated individuals."""
    population: list[Individual]
    """Sorted best first."""
    accepted: list[Individual]
    max_latency_ms: float
    """Infinite if there is no limit."""
    has_budget: bool


class KnowledgeSource(Protocol):
    """A part of the belief space, which learns from each generation and proposes offspring."""

    def update(self, generation: Generation) -> None: ...

    def propose(self, count: int, rng: np.random.Generator) -> list[Genotype]: ...


def select_by_rank(ranked: Sequence[Individual], rng: np.random.Generator) -> Individual:
    """Return a random member, with a probability that falls linearly from first to last."""
    return ranked[int(len(ranked) * min(rng.random(), rng.random()))]
