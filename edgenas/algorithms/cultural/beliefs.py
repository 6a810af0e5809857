"""The belief space: five knowledge sources, updated from the accepted individuals."""

import numpy as np

from edgenas.algorithms.cultural.acceptance import rank_individuals
from edgenas.algorithms.cultural.domain import Domain, LatencyModel
from edgenas.algorithms.cultural.history import History
from edgenas.algorithms.cultural.normative import Normative
from edgenas.algorithms.cultural.problem import Generation, KnowledgeSource, Problem
from edgenas.algorithms.cultural.situational import Situational
from edgenas.algorithms.cultural.topographic import Topographic

POPULATION_SIZE = 12
_ACCEPTED_FRACTION = 0.35
_ERROR_WEIGHT_WITH_BUDGET = 0.95
_GOLDEN_RATIO = (1 + 5**0.5) / 2  # its multiples modulo 1 are a low-discrepancy sequence


class BeliefSpace:
    """Holds the knowledge sources. The keys of `sources` are stored in runs."""

    def __init__(
        self, problem: Problem, latency_model: LatencyModel, rng: np.random.Generator
    ) -> None:
        self.normative = Normative(problem, rng)
        self.situational = Situational(problem)
        self.domain = Domain(problem, latency_model)
        self.topographic = Topographic(problem, self.domain)
        self.history = History(problem, self.normative, self.domain, self.situational)
        self.sources: dict[str, KnowledgeSource] = {
            "normative": self.normative,
            "situational": self.situational,
            "topographic": self.topographic,
            "domain": self.domain,
            "history": self.history,
        }

    def update(self, max_latency_ms: float, has_budget: bool) -> None:
        """Select the population, accept its best members, and update every knowledge source."""
        individuals = self.history.list_individuals()
        self.normative.update_intervals(individuals, max_latency_ms)
        # A budget fixes the trade-off. Without a budget, each generation uses different weights.
        varying_weight = len(individuals) * _GOLDEN_RATIO % 1
        error_weight = _ERROR_WEIGHT_WITH_BUDGET if has_budget else varying_weight
        weights = np.array([error_weight, 1 - error_weight])
        ranked = rank_individuals(individuals, self.normative.intervals, weights, max_latency_ms)
        population = ranked[:POPULATION_SIZE]
        accepted = population[: max(2, round(_ACCEPTED_FRACTION * len(population)))]
        generation = Generation(individuals, population, accepted, max_latency_ms, has_budget)
        for source in self.sources.values():
            source.update(generation)
