"""The surrogate model."""

import numpy as np
import pytest

from edgenas.algorithms.cultural.problem import Problem
from edgenas.algorithms.cultural.surrogate import Surrogate
from tests.support.cultural import PROBLEM


@pytest.mark.parametrize("feature_kind", ["descriptors", "genes", "tallies"])
def test_surrogate_learns_from_informative_feature_kind(feature_kind):
    rng = np.random.default_rng(0)
    genotypes = list(dict.fromkeys(PROBLEM.sample_genotype(rng) for _ in range(140)))
    descriptors = dict(zip(genotypes, rng.normal(size=(140, 4)), strict=False))
    compute_target, count = {
        "descriptors": (lambda genes: np.sin(descriptors[genes][0]), 30),
        "genes": (lambda genes: (genes[0] == 2) - (genes[3] == 1) + genes[4] / 4, 50),
        "tallies": (lambda genes: 2 * genes.count(1) - genes.count(3), 15),
    }[feature_kind]
    surrogate, targets = (
        Surrogate(Problem(PROBLEM.genes, describe=descriptors.get)),
        list(map(compute_target, genotypes)),
    )
    surrogate.fit(genotypes[:count], np.array(targets[:count], float), count)
    assert np.corrcoef(surrogate.predict(genotypes[count:])[0], targets[count:])[0, 1] > 0.9
