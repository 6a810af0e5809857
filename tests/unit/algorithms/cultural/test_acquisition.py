"""The acquisition function."""

import numpy as np

from edgenas.algorithms.cultural.acquisition import ErrorDistribution


def test_expected_improvement_matches_monte_carlo():
    levels = np.array([0.05, 0.3, 1.0])
    errors = 0.1 + np.random.default_rng(0).lognormal(-1.5, 0.6, (200_000, 1))
    exact = ErrorDistribution(0.1, np.array([-1.5]), np.array([0.6])).compute_expected_improvement(
        levels
    )
    np.testing.assert_allclose(exact[0], np.maximum(levels - errors, 0).mean(axis=0), atol=2e-3)
