"""History knowledge."""

import numpy as np
import pytest

from edgenas.algorithms.cultural.history import MAX_STALLED_EVALUATIONS
from edgenas.algorithms.cultural.search import CulturalSearch
from tests.support.cultural import PROBLEM, create_fitted_search


def test_stall_triggers_one_restart_from_prior():
    def ask_probes(stalled_evaluations):
        search.beliefs.history.stalled_evaluations = stalled_evaluations
        return search.ask_probe()

    search = create_fitted_search()
    restarts, regular = ([ask_probes(n) for _ in range(30)] for n in (MAX_STALLED_EVALUATIONS, 0))
    assert {item.source for item in restarts} == {"history"}
    restart_mean, regular_mean = (
        np.mean([item.genotype[3:] for item in group]) for group in (restarts, regular)
    )
    assert abs(restart_mean - 2) < 0.4 and regular_mean > 2.7
    assert ask_probes(MAX_STALLED_EVALUATIONS) and not search.beliefs.history.reset_if_stalled()


def test_errors_are_extrapolated_across_fidelities():
    search = CulturalSearch(PROBLEM)
    promoted, better = (0,) * 6, (1,) * 6
    for genotype, result, fidelity in [(promoted, 0.5, 1), (better, 0.45, 1), (promoted, 0.3, 3)]:
        search.tell_latency(genotype, 1.0)
        search.tell_error(genotype, result, fidelity=fidelity)
    assert search.beliefs.situational.archive == [(better, pytest.approx(0.25), 1.0)]
