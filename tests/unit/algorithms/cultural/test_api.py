"""The public function `cultural_search`."""

import math
import subprocess
import sys

import pytest

from edgenas import cultural_search
from edgenas.algorithms.cultural.acceptance import find_pareto_front
from edgenas.algorithms.cultural.problem import Individual
from tests.support.cultural import (
    CHOICES,
    compute_back_heavy_latency,
    compute_error,
    compute_front_heavy_latency,
)


def test_cultural_search_winner_depends_on_latency():
    def find_winner(latency):
        return cultural_search(
            CHOICES, error=compute_error, latency_ms=latency, evaluations=25, latency_probes=50,
            latency_budget_ms=12, seed=0,
        )[-1]  # fmt: skip

    first, second = (
        find_winner(compute_front_heavy_latency),
        find_winner(compute_back_heavy_latency),
    )
    assert first.latency_ms <= 12 < compute_back_heavy_latency(first.genotype)
    assert second.latency_ms <= 12 < compute_front_heavy_latency(second.genotype)


@pytest.mark.parametrize("probes", [0, 7, 60])
@pytest.mark.parametrize("budget_ms", [None, 6])
def test_cultural_search_respects_call_limits(probes, budget_ms):
    probed, evaluated = [], []

    def record_latency(genes):
        probed.append(genes)
        return None if genes[0] == 1 else compute_front_heavy_latency(genes)

    def record_error(genes):
        evaluated.append(genes)
        return {1: None, 2: math.nan}.get(genes[1], compute_error(genes))

    front = cultural_search(
        CHOICES, error=record_error, latency_ms=record_latency, evaluations=15,
        latency_probes=probes, latency_budget_ms=budget_ms, seed=1,
    )  # fmt: skip
    feasible = [g for g in evaluated if g[1] not in (1, 2)]
    assert len(probed) == len(set(probed)) and len(evaluated) == len(set(evaluated))
    assert all(type(value) is int for genes in probed for value in genes)
    assert len(feasible) == 15
    assert len([g for g in set(probed) - set(evaluated) if g[0] != 1]) <= probes
    results = [Individual(g, compute_error(g), compute_front_heavy_latency(g)) for g in feasible]
    assert front == find_pareto_front(
        [r for r in results if r.latency_ms <= (budget_ms or math.inf)]
    )


def test_cultural_search_exhausts_small_space():
    front = cultural_search([3, 1, 4], error=lambda g: -sum(g), latency_ms=sum, evaluations=99)
    assert [item[1:] for item in front] == [(-n, n) for n in range(6)]


@pytest.mark.parametrize(("result", "size"), [(None, 0), (1.0, 1)])
def test_cultural_search_handles_constant_objectives(result, size):
    front = cultural_search(
        [4] * 3,
        error=lambda g: result,
        latency_ms=lambda g: 1,
        evaluations=20,
        describe=lambda g: [1],
    )
    assert len(front) == size


@pytest.mark.parametrize(
    "change", [{"choices": []}, {"choices": [0]}, {"evaluations": 0}, {"latency_budget_ms": -1}]
)
def test_cultural_search_names_invalid_argument(change):
    with pytest.raises(ValueError, match=next(iter(change))):
        cultural_search(
            **{"choices": [2], "error": sum, "latency_ms": sum, "evaluations": 1} | change
        )


@pytest.mark.slow
def test_cultural_search_is_reproducible_in_subprocess_without_torch():
    call = (
        "cultural_search([5]*5, error=lambda g: -g[0]*g[1], latency_ms=sum, evaluations=15, seed=4)"
    )
    code = f"import sys; from edgenas import cultural_search; print({call}, 'torch' in sys.modules)"
    output = subprocess.check_output([sys.executable, "-c", code], text=True)
    expected = cultural_search(
        [5] * 5, error=lambda g: -g[0] * g[1], latency_ms=sum, evaluations=15, seed=4
    )
    assert output == f"{expected} False\n"
