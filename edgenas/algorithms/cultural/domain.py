"""Domain knowledge: a latency model of the device, and the mutations that use the model."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from edgenas.algorithms.cultural.problem import Generation, Individual, Problem, select_by_rank
from edgenas.algorithms.cultural.surrogate import MAX_TRAINING_POINTS, Surrogate
from edgenas.core.records import Genotype

_MIN_MEASUREMENTS = 3
_REFIT_GROWTH_FACTOR = 1.05
_ACCEPTABLE_RELATIVE_STD = 0.045
_PARENT_COUNT = 2
_MAX_REPAIR_ROUNDS = 10
_MUTATIONS_PER_ROUND = 4
MIN_TARGET_FRACTION = 0.8
"""A latency between this fraction of a target and the target counts as on target."""


class LatencyModel(Protocol):
    """A regression model from genotypes to latencies in milliseconds."""

    prior_measurement_count: int
    """The number of measurements from previous runs that the model starts with."""

    def fit(self, genotypes: Sequence[Genotype], latencies_ms: np.ndarray) -> None: ...

    def predict(self, genotypes: Sequence[Genotype]) -> np.ndarray: ...

    def compute_covariance(self, genotypes: Sequence[Genotype]) -> np.ndarray:
        """Return the covariance matrix of the predictions' relative errors."""


class GenericLatencyModel:
    """A Gaussian process on log latency, for a search space that has no latency model."""

    prior_measurement_count = 0

    def __init__(self, problem: Problem) -> None:
        self._surrogate = Surrogate(problem)

    def fit(self, genotypes: Sequence[Genotype], latencies_ms: np.ndarray) -> None:
        latest = slice(-MAX_TRAINING_POINTS, None)
        self._surrogate.fit(genotypes[latest], np.log(latencies_ms[latest]), len(genotypes))

    def predict(self, genotypes: Sequence[Genotype]) -> np.ndarray:
        return np.exp(self._surrogate.predict(genotypes)[0])

    def compute_covariance(self, genotypes: Sequence[Genotype]) -> np.ndarray:
        return np.diag(self._surrogate.predict(genotypes)[1] ** 2)


class Domain:
    """Stores measured latencies, predicts the others, and mutates genotypes to a latency target."""

    def __init__(self, problem: Problem, model: LatencyModel) -> None:
        self._problem = problem
        self._model = model
        self.measured_ms: dict[Genotype, float] = {}
        self._fitted_count = -1

    @property
    def can_predict(self) -> bool:
        return len(self.measured_ms) + self._model.prior_measurement_count >= _MIN_MEASUREMENTS

    def predict_latencies_ms(self, genotypes: Sequence[Genotype]) -> np.ndarray:
        """Return each genotype's measured latency, or the model's prediction if unmeasured."""
        latencies_ms = np.array([self.measured_ms.get(genotype, np.nan) for genotype in genotypes])
        if unmeasured := np.flatnonzero(np.isnan(latencies_ms)).tolist():
            self._refit_model()
            latencies_ms[unmeasured] = self._model.predict([genotypes[i] for i in unmeasured])
        return latencies_ms

    def predict_distribution(self, genotypes: Sequence[Genotype]) -> tuple[np.ndarray, np.ndarray]:
        """Return (latencies_ms, relative_stds). The relative error is zero where measured."""
        stds = np.array([genotype not in self.measured_ms for genotype in genotypes], float)
        latencies_ms = self.predict_latencies_ms(genotypes)
        if stds.any():
            stds *= np.sqrt(np.diag(self._model.compute_covariance(genotypes)))
        return latencies_ms, stds

    def select_probe_by_variance_reduction(
        self, genotypes: Sequence[Genotype], weights: np.ndarray
    ) -> int | None:
        """Return the index of the genotype whose measurement most reduces the weighted variance.

        Returns None if the weighted variance of the predictions is already acceptable.
        """
        self._refit_model()
        covariance = self._model.compute_covariance(genotypes)
        variances = np.diag(covariance)
        if weights @ variances <= _ACCEPTABLE_RELATIVE_STD**2 * weights.sum():
            return None
        return int((weights @ covariance**2 / variances * (weights > 0)).argmax())

    def update(self, generation: Generation) -> None:
        self._generation = generation

    def propose(self, count: int, rng: np.random.Generator) -> list[Genotype]:
        """Return good genotypes with two mutations whose latency changes offset each other.

        When latency is the active constraint, no single mutation reaches these offspring. With a
        budget, the offspring use the whole budget. The most accurate individual is a possible
        parent even if it is over the budget, and is then repaired.
        """
        generation = self._generation
        most_accurate = min(generation.individuals, key=lambda individual: individual.error)
        parents = [
            select_by_rank([*generation.accepted, most_accurate], rng) for _ in range(_PARENT_COUNT)
        ]
        offspring_by_parent = [self._mutate_gene_pairs(parent, count, rng) for parent in parents]
        return [child for row in zip(*offspring_by_parent, strict=True) for child in row][:count]

    def repair_latency(
        self,
        genotypes: list[Genotype],
        min_ms: float,
        max_ms: float,
        rng: np.random.Generator,
        allowed_violations: int = 0,
    ) -> list[Genotype]:
        """Return `genotypes`, each mutated greedily towards a predicted latency within the bounds.

        Stops when at most `allowed_violations` genotypes are out of bounds, or after
        `_MAX_REPAIR_ROUNDS` rounds.
        """
        if not self.can_predict:
            return genotypes
        genotypes = list(genotypes)
        violations = _compute_violations(self.predict_latencies_ms(genotypes), min_ms, max_ms)
        for _ in range(_MAX_REPAIR_ROUNDS):
            indices = np.flatnonzero(violations)
            if len(indices) <= allowed_violations:
                break
            mutants = [
                self._problem.mutate_gene(genotypes[index], rng)
                for index in indices.repeat(_MUTATIONS_PER_ROUND)
            ]
            mutants_ms = self.predict_latencies_ms(mutants).reshape(-1, _MUTATIONS_PER_ROUND)
            mutant_violations = _compute_violations(mutants_ms, min_ms, max_ms)
            best_columns = mutant_violations.argmin(axis=1)
            for row, (index, column) in enumerate(zip(indices, best_columns, strict=True)):
                if mutant_violations[row, column] < violations[index]:
                    genotypes[index] = mutants[row * _MUTATIONS_PER_ROUND + column]
                    violations[index] = mutant_violations[row, column]
        return genotypes

    def _refit_model(self) -> None:
        count = max(self._fitted_count, 0)
        # Refit at fixed counts, so that the model does not depend on when it was queried.
        while (next_count := int(count * _REFIT_GROWTH_FACTOR) + 1) <= len(self.measured_ms):
            count = next_count
        if count > self._fitted_count:
            genotypes = list(self.measured_ms)[:count]
            latencies_ms = np.array([self.measured_ms[genotype] for genotype in genotypes])
            self._model.fit(genotypes, latencies_ms)
            self._fitted_count = count

    def _mutate_gene_pairs(
        self, parent: Individual, count: int, rng: np.random.Generator
    ) -> list[Genotype]:
        """Draw `count` mutations of `parent`, and combine the pairs nearest the latency target."""
        mutants = [self._problem.mutate_gene(parent.genotype, rng) for _ in range(count)]
        if not self.can_predict:
            return mutants
        deltas = np.subtract(mutants, parent.genotype)
        deltas_ms = self.predict_latencies_ms(mutants) - parent.latency_ms
        target_ms = self._generation.max_latency_ms
        if not self._generation.has_budget:
            target_ms = min(parent.latency_ms, target_ms)
        first, second = rng.permutation(np.triu_indices(count, 1), axis=1)
        totals_ms = np.maximum(parent.latency_ms + deltas_ms[first] + deltas_ms[second], 1e-9)
        violations = _compute_violations(totals_ms, MIN_TARGET_FRACTION * target_ms, target_ms)
        has_conflict = (deltas[first] * deltas[second]).any(axis=1)
        best = np.lexsort([violations, has_conflict])[:count]
        genes = np.array(mutants)
        offspring = np.where(deltas[first[best]], genes[first[best]], genes[second[best]])
        return [self._problem.canonicalize(tuple(child)) for child in offspring.tolist()]


def _compute_violations(latencies_ms: np.ndarray, min_ms: float, max_ms: float) -> np.ndarray:
    """Return the factor by which each latency is out of bounds, minus 1. Zero is within bounds."""
    return np.maximum(np.maximum(min_ms / latencies_ms, latencies_ms / max_ms) - 1, 0)
