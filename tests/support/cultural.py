"""A synthetic problem for the tests of the cultural search."""

import numpy as np

from edgenas.algorithms.cultural.problem import Problem
from edgenas.algorithms.cultural.search import CulturalSearch
from edgenas.core.records import Gene

SOURCES = ["normative", "situational", "topographic", "domain", "history"]
CHOICES = [5] * 6
PROBLEM = Problem([Gene(str(i), size) for i, size in enumerate(CHOICES)])


def compute_error(genes):
    return 1 / (1 + np.sqrt(genes).sum())


def compute_front_heavy_latency(genes):
    """Return a latency to which the first three genes contribute most."""
    return 1 + np.dot(genes, [3, 2.5, 2, 0.4, 0.3, 0.2])


def compute_back_heavy_latency(genes):
    return compute_front_heavy_latency(genes[::-1])


def create_fitted_search(error=compute_error, latency=compute_front_heavy_latency, **options):
    """Return a search with the results of 30 fixed genotypes, independent of its own asks."""
    search, rng = CulturalSearch(PROBLEM, seed=0, **options), np.random.default_rng(1)
    for genotype in dict.fromkeys(PROBLEM.sample_genotype(rng) for _ in range(30)):
        search.tell_latency(genotype, latency(genotype))
        assert search.ask_evaluation(force=True).genotype == genotype
        search.tell_error(genotype, error(genotype))
    return search


def collect_proposals(search, source):
    """Return an array with one row per genotype that `source` generates."""
    rng = np.random.default_rng(2)
    batches = [search.beliefs.sources[source].propose(6, rng) for _ in range(32)]
    if source == "history":  # proposes random genotypes, and uses its model in local search
        return np.array(
            [search.beliefs.history.run_local_search(offspring, list, rng) for offspring in batches]
        )
    return np.concatenate(batches)
