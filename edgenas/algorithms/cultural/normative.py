"""Normative knowledge: a distribution over each gene's values, and each objective's interval."""

from collections.abc import Sequence

import numpy as np

from edgenas.algorithms.cultural.acceptance import find_pareto_front, stack_objectives
from edgenas.algorithms.cultural.problem import Generation, Individual, Problem
from edgenas.core.records import Genotype

_PRIOR_SAMPLE_COUNT = 200
_PRIOR_WEIGHT = 0.15
_PRIOR_STRENGTH, _MIN_RELATIVE_PROBABILITY = 3, 1e-3


class Normative:
    """Estimates the gene distributions of the accepted individuals, and samples from them."""

    def __init__(self, problem: Problem, rng: np.random.Generator) -> None:
        self._problem = problem
        samples = [problem.sample_genotype(rng) for _ in range(_PRIOR_SAMPLE_COUNT)]
        self._prior = self._compute_frequencies(samples)
        self.norms = self._prior
        """For each gene, the probability of each value."""
        self.intervals = np.zeros((2, 2))
        """The ideal and the nadir point (rows) of error and latency (columns)."""

    def update_intervals(self, individuals: list[Individual], max_latency_ms: float) -> None:
        """Set `intervals` to the front's extent. Call this before acceptance, which uses them."""
        feasible = [member for member in individuals if member.latency_ms <= max_latency_ms]
        feasible = feasible or individuals
        front = stack_objectives(find_pareto_front(feasible))
        # A front of one point has no extent, so the dominated individuals set the nadir.
        nadir = (front if len(front) > 1 else stack_objectives(feasible)).max(axis=0)
        self.intervals = np.array([front.min(axis=0), nadir])
        if np.isfinite(max_latency_ms):
            self.intervals[1, 1] = max_latency_ms

    def update(self, generation: Generation) -> None:
        accepted = self._compute_frequencies([member.genotype for member in generation.accepted])
        self.norms = [
            _PRIOR_WEIGHT * prior + (1 - _PRIOR_WEIGHT) * observed
            for prior, observed in zip(self._prior, accepted, strict=True)
        ]

    def propose(self, count: int, rng: np.random.Generator) -> list[Genotype]:
        """Return genotypes whose genes are sampled independently from `norms`."""
        columns = [rng.choice(len(norm), count, p=norm).tolist() for norm in self.norms]
        return [self._problem.canonicalize(genes) for genes in zip(*columns, strict=True)]

    def compute_prior_weights(
        self, genotypes: Sequence[Genotype], evaluation_count: int
    ) -> np.ndarray:
        """Return factors on acquisition values, which tend to 1 as `evaluation_count` grows.

        With few evaluations, the error model is most uncertain of atypical genotypes, and so scores
        them highest. If the space has a prior, atypical genotypes are known to be bad. Otherwise
        they are worth exploring, and every factor is 1.
        """
        if self._problem.prior is None:
            return np.ones(len(genotypes))
        log_probabilities = [
            np.log(norm[values] / norm.max() + _MIN_RELATIVE_PROBABILITY)
            for norm, values in zip(self.norms, np.array(genotypes).T, strict=True)
        ]
        return np.exp(np.sum(log_probabilities, 0) * _PRIOR_STRENGTH / evaluation_count)

    def _compute_frequencies(self, genotypes: list[Genotype]) -> list[np.ndarray]:
        frequencies = []
        for gene, values in zip(self._problem.genes, np.array(genotypes).T, strict=True):
            counts = np.bincount(values, minlength=gene.size).astype(float)
            if gene.ordered:  # a good value is evidence for the adjacent values too
                counts = np.convolve(counts, [0.08, 1, 0.08])[1:-1]
            frequencies.append(counts / counts.sum())
        return frequencies
