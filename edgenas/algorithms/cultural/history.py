"""History knowledge: all evaluations, the error model fitted to them, and stall detection."""

import heapq
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import pairwise

import numpy as np
from scipy.special import ndtr

from edgenas.algorithms.cultural.acquisition import (
    ErrorDistribution,
    compute_hypervolume_improvement,
)
from edgenas.algorithms.cultural.domain import Domain
from edgenas.algorithms.cultural.normative import Normative
from edgenas.algorithms.cultural.problem import Generation, Individual, Problem
from edgenas.algorithms.cultural.situational import Situational
from edgenas.algorithms.cultural.surrogate import MAX_TRAINING_POINTS, Surrogate
from edgenas.core.records import Genotype

GenotypeFilter = Callable[[list[Genotype]], list[Genotype]]

MAX_STALLED_EVALUATIONS = 10
_LOCAL_SEARCH_ROUNDS, _BEAM_WIDTH, _MUTATIONS_PER_PARENT = 2, 4, 6
# Gauss-Hermite quadrature of a standard normal variable.
_QUADRATURE_NODES, _QUADRATURE_WEIGHTS = np.array([[-(3**0.5), 0, 3**0.5], [1 / 6, 2 / 3, 1 / 6]])


class History:
    """Records errors, and scores genotypes with a surrogate model of the error."""

    def __init__(
        self, problem: Problem, normative: Normative, domain: Domain, situational: Situational
    ) -> None:
        self._normative = normative
        self._problem = problem
        self._domain = domain
        self._situational = situational
        self.model = Surrogate(problem)
        self._is_model_stale = True
        self.errors: dict[Genotype, dict[float, float]] = {}
        """Maps each genotype to its error at each evaluated fidelity."""
        self.stalled_evaluations = 0
        """Evaluations since the archive last gained a member, or since the last restart."""

    def record_error(self, genotype: Genotype, error: float, fidelity: float) -> None:
        self.errors.setdefault(genotype, {})[fidelity] = error

    def list_individuals(self) -> list[Individual]:
        """Return all evaluated individuals, with errors extrapolated to the highest fidelity.

        Each error is reduced by the mean improvement of the genotypes that were trained further.
        """
        improvements = defaultdict(list)
        for errors in self.errors.values():
            for lower, higher in pairwise(sorted(errors)):
                improvements[lower].append(errors[lower] - errors[higher])
        means = {fidelity: np.mean(values) for fidelity, values in improvements.items()}
        individuals = []
        latencies_ms = self._domain.predict_latencies_ms(list(self.errors)).tolist()
        for (genotype, errors), latency_ms in zip(self.errors.items(), latencies_ms, strict=True):
            max_fidelity = max(errors)
            correction = sum(mean for fidelity, mean in means.items() if fidelity >= max_fidelity)
            error = float(errors[max_fidelity] - correction)
            individuals.append(Individual(genotype, error, latency_ms))
        return individuals

    def update(self, generation: Generation) -> None:
        self._generation = generation
        self._is_model_stale = True

    def compute_acquisition(self, genotypes: Sequence[Genotype]) -> np.ndarray:
        """Return each genotype's hypervolume improvement, integrated over error and latency.

        The value is weighted by the probability of meeting `max_latency_ms`, and by the norms.
        """
        self._refit_model()
        generation = self._generation
        latencies_ms, stds = self._domain.predict_distribution(genotypes)
        distribution = ErrorDistribution(self._error_offset, *self.model.predict(genotypes))
        nodes_ms = latencies_ms * np.exp(np.outer(_QUADRATURE_NODES, stds))
        improvements = compute_hypervolume_improvement(
            distribution, nodes_ms, self._situational.archive, generation
        )
        log_margins = np.log(generation.max_latency_ms / latencies_ms)
        feasibility = np.where(
            stds > 0, ndtr(log_margins / np.maximum(stds, 1e-9)), log_margins >= 0
        )
        prior_weights = self._normative.compute_prior_weights(genotypes, len(self.errors))
        return _QUADRATURE_WEIGHTS @ improvements * feasibility * prior_weights

    def propose(self, count: int, rng: np.random.Generator) -> list[Genotype]:
        """Return random genotypes, from which local search can reach unexplored regions."""
        return [self._problem.sample_genotype(rng) for _ in range(count)]

    def reset_if_stalled(self) -> bool:
        """Return whether the search has stalled, and if so reset `stalled_evaluations`."""
        is_stalled = self.stalled_evaluations >= MAX_STALLED_EVALUATIONS
        if is_stalled:
            self.stalled_evaluations = 0
        return is_stalled

    def run_local_search(
        self, offspring: list[Genotype], filter_mutants: GenotypeFilter, rng: np.random.Generator
    ) -> Genotype:
        """Return the genotype with the best acquisition value among `offspring` and its mutants."""
        scores = dict(zip(offspring, self.compute_acquisition(offspring), strict=True))
        for _ in range(_LOCAL_SEARCH_ROUNDS):
            beam = heapq.nlargest(_BEAM_WIDTH, scores, key=scores.__getitem__)
            mutants = (
                self._problem.mutate_gene(parent, rng) for parent in beam * _MUTATIONS_PER_PARENT
            )
            if unscored := filter_mutants([mutant for mutant in mutants if mutant not in scores]):
                scores.update(zip(unscored, self.compute_acquisition(unscored), strict=True))
        return max(scores, key=scores.__getitem__)

    def _refit_model(self) -> None:
        if not self._is_model_stale:
            return
        individuals = self._generation.individuals
        archive = self._situational.archive[: MAX_TRAINING_POINTS // 2]
        by_priority = [*self._generation.population, *archive, *reversed(individuals)]
        sample = list(dict.fromkeys(by_priority))[:MAX_TRAINING_POINTS]
        errors = np.array([individual.error for individual in sample])
        # A shifted logarithm keeps a few very high errors from dominating the fit.
        median_excess = (np.median(errors) - errors.min()) or np.ptp(errors) or 1.0
        self._error_offset = errors.min() - median_excess / 2
        genotypes = [individual.genotype for individual in sample]
        self.model.fit(genotypes, np.log(errors - self._error_offset), len(individuals))
        self._is_model_stale = False
