"""Normative knowledge."""

import numpy as np

from edgenas.algorithms.cultural.normative import Normative
from edgenas.algorithms.cultural.problem import Problem
from tests.support.cultural import PROBLEM


def test_prior_weights_penalize_atypical_genotypes_early():
    def compute_weights(problem, evaluations):
        normative = Normative(problem, np.random.default_rng(0))
        return normative.compute_prior_weights([(1,) * 6, (1, 1, 1, 1, 4, 4)], evaluations)

    with_prior = Problem(PROBLEM.genes, prior=lambda rng: tuple(rng.binomial(4, 0.3, 6)))
    (typical, atypical), (_, later) = (
        compute_weights(with_prior, 6),
        compute_weights(with_prior, 200),
    )
    assert typical > 0.9 and atypical < 0.1 and later > 0.8
    assert compute_weights(PROBLEM, 6).tolist() == [1, 1]
