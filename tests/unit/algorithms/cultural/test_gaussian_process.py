"""The Gaussian process, with scikit-learn as the reference."""

import math

import numpy as np
import pytest
from scipy.optimize import approx_fprime
from sklearn.gaussian_process import GaussianProcessRegressor, kernels

from edgenas.algorithms.cultural.gaussian_process import GaussianProcess


def test_gaussian_process_matches_scikit_learn():
    rng = np.random.default_rng(0)
    features, targets, queries = (
        rng.normal(size=(30, 4)),
        rng.normal(size=30),
        rng.normal(size=(9, 4)),
    )
    process = GaussianProcess(np.array([0, 0, 1, 2]), ["a", "a", "b"], {"a": 1, "b": 3})
    hyperparameters = rng.normal(size=8) / 2
    value, gradient = process.compute_negative_log_posterior(hyperparameters, features, targets)
    # scikit-learn's DotProduct has no per-column slope, so scale the columns instead.
    scales = np.sqrt(process.slopes)
    smooth = process.amplitude * kernels.Matern(scales / np.sqrt(process.weights), nu=2.5)
    reference = GaussianProcessRegressor(
        smooth + kernels.DotProduct(1), alpha=process.noise, optimizer=None
    ).fit(features * scales, targets)
    means, stds = reference.predict(queries * scales, return_std=True)
    np.testing.assert_allclose(process.predict(queries), [means, stds**2], rtol=1e-6)
    prior_term = (hyperparameters @ hyperparameters - len(targets) * math.log(2 * math.pi)) / 2
    assert value == pytest.approx(prior_term - reference.log_marginal_likelihood_value_)
    numeric = approx_fprime(
        hyperparameters,
        lambda x: process.compute_negative_log_posterior(x, features, targets)[0],
        1e-6,
    )
    np.testing.assert_allclose(gradient, numeric, rtol=1e-3, atol=1e-3)
