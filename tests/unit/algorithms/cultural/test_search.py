"""The ask-and-tell interface."""

import itertools

import numpy as np

from edgenas.algorithms.cultural.api import run_to_completion
from edgenas.algorithms.cultural.search import CulturalSearch
from tests.support.cultural import PROBLEM, compute_error, compute_front_heavy_latency


def test_search_accepts_pending_asks_and_unordered_tells():
    search, evaluated = CulturalSearch(PROBLEM, seed=0), []
    for _ in range(4):
        for probe in [search.ask_probe() for _ in range(6)][::-1]:
            search.tell_latency(probe.genotype, compute_front_heavy_latency(probe.genotype))
        for proposal in [search.ask_evaluation() for _ in range(4)][::-1]:
            search.tell_error(proposal.genotype, compute_error(proposal.genotype))
            evaluated.append(proposal.genotype)
    assert len(set(evaluated)) == len(search.beliefs.history.errors) == 16


def test_search_converges_near_budget_and_optimum():
    search = CulturalSearch(PROBLEM, latency_budget_ms=12, seed=0)
    evaluated = run_to_completion(search, compute_error, compute_front_heavy_latency, 40, 120)
    allowed = [
        g for g in itertools.product(range(5), repeat=6) if compute_front_heavy_latency(g) <= 12
    ]
    assert min(item.error for item in evaluated) <= sorted(map(compute_error, allowed))[10]
    assert 10 < np.median([item.latency_ms for item in evaluated]) <= 12
