"""The space of a trained supernet's subnets, which the cultural search explores."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from edgenas.algorithms.cultural.problem import Problem
from edgenas.spaces.darts.costs import estimate_network_work
from edgenas.spaces.darts.layout import OPS, list_edges
from edgenas.spaces.darts.space import DartsSpace
from edgenas.spaces.darts.spec import DartsSpec
from tests.support.supernets import (
    SLOWEST_OP,
    create_budget,
    create_layout,
    create_slow_logits,
    prune_randomly,
)


@pytest.mark.slow
@settings(max_examples=15)
@given(st.integers(0, 99))
def test_space_contains_only_live_ops_and_its_seed_architecture(seed):
    rng, layout = np.random.default_rng(seed), prune_randomly(create_layout("ecopronas"), seed)
    logits = rng.normal(size=np.shape(layout.live))
    seed_architecture = (
        create_budget(1e-9).derive_within_limit(layout, logits).model_dump(mode="json")
    )
    seeded_space = DartsSpace(layout, logits, seed_architecture)
    ((seed_genotype,),) = seeded_space.list_seed_genotypes()
    assert (
        seeded_space.get_architecture(seeded_space.canonicalize(seed_genotype)) == seed_architecture
    )

    space = DartsSpace(layout, logits)
    problem = Problem(space.genes, space.canonicalize, preferences=space.value_probabilities)
    for genotype in (
        space.sample_genotype(rng),
        problem.mutate_genes(problem.sample_uniform_genotype(rng), rng),
    ):
        network = DartsSpec(**space.get_architecture(genotype))
        assert space.canonicalize(genotype) == genotype
        assert space.get_workload(genotype) == pytest.approx(estimate_network_work(network))
        for plan, cell in zip(layout.cells, network.list_cell_plans(), strict=True):
            edges = [(2 + index // 2, source) for index, (_, source) in enumerate(cell.edges)]
            assert len(set(edges)) == len(edges)
            for edge, (op, _) in zip(edges, cell.edges, strict=True):
                assert layout.live[plan.table][list_edges(3).index(edge)][OPS.index(op)]


def test_mixing_weights_bias_sampling_and_mutation():
    layout, rng = create_layout("ecopronas"), np.random.default_rng(0)
    space = DartsSpace(layout, create_slow_logits(layout))
    problem = Problem(space.genes, space.canonicalize, preferences=space.value_probabilities)
    mutated = space.list_smallest_genotypes()[0]
    for _ in range(100):
        mutated = problem.mutate_gene(mutated, rng)
    for genotype in (space.sample_genotype(rng), mutated):
        assert str(space.get_architecture(genotype)).count(OPS[SLOWEST_OP]) > 24 / 2
