"""A Gaussian process for a few hundred points, with a linear, a Matern 5/2 and a noise kernel.

A search makes thousands of small fits and predictions, in which scikit-learn's input checks and
kernel objects cost several times the linear algebra. The tests use scikit-learn as the reference.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from scipy.linalg import cho_solve, cholesky
from scipy.optimize import minimize

_PRIOR_NOISE, _PRIOR_VARIANCE = 0.05, 0.5
_MIN_NOISE, _MAX_LOG_VALUE = 1e-4, 8
# Prior standard deviations of log hyperparameters: the part common to a kind, and a group's own.
_KIND_STD, _GROUP_STD = 1.5, 1.0
_MAX_OPTIMIZER_ITERATIONS = 15


class _Kernel(NamedTuple):
    total: np.ndarray
    matern: np.ndarray
    matern_derivative: np.ndarray
    """With respect to the squared distance."""


class GaussianProcess:
    """Regression for targets of about unit variance.

    Each group of columns has a weight in the Matern kernel's distance and a slope in the linear
    kernel, and the prior correlates the groups of one kind. Hyperparameters are whitened: their
    prior is the standard normal distribution.
    """

    def __init__(
        self, groups: np.ndarray, kinds: Sequence[str], kind_variances: Mapping[str, float]
    ) -> None:
        """`groups` gives each column's group, and `kinds` each group's kind."""
        self._group_mask = np.equal.outer(np.arange(len(kinds)), groups).astype(float)
        is_same_kind = np.equal.outer(*[np.unique(kinds, return_inverse=True)[1]] * 2)
        fractions = [kind_variances[kind] for kind in kinds] / is_same_kind.sum(axis=1)
        variances = _PRIOR_VARIANCE * fractions / fractions.sum()
        self._prior_log_means = np.log([_PRIOR_NOISE, _PRIOR_VARIANCE, *variances, *variances])
        prior_covariance = _KIND_STD**2 * np.eye(len(self._prior_log_means))
        group_covariance = _KIND_STD**2 * is_same_kind + _GROUP_STD**2 * np.eye(len(kinds))
        prior_covariance[2:, 2:] = np.kron(np.eye(2), group_covariance)
        self._prior_cholesky = cholesky(prior_covariance, lower=True)
        self.default_hyperparameters = np.zeros(len(prior_covariance))

    def optimize_hyperparameters(
        self, initial: np.ndarray, features: np.ndarray, targets: np.ndarray
    ) -> np.ndarray:
        """Return the MAP estimate, since maximum likelihood overfits a few dozen points."""
        return minimize(
            self.compute_negative_log_posterior,
            initial,
            (features, targets),
            "L-BFGS-B",
            jac=True,
            options={"maxiter": _MAX_OPTIMIZER_ITERATIONS},
        ).x

    def fit(self, hyperparameters: np.ndarray, features: np.ndarray, targets: np.ndarray) -> None:
        """Condition on the training points, with fixed `hyperparameters`."""
        log_values = self._prior_log_means + self._prior_cholesky @ hyperparameters
        values = np.exp(np.minimum(log_values, _MAX_LOG_VALUE))
        self.noise, self.amplitude = values[0] + _MIN_NOISE, values[1]
        self.weights, self.slopes = values[2:].reshape(2, -1) @ self._group_mask
        self._features, identity = features, np.eye(len(targets))
        covariance, self._matern, self._matern_derivative = self._compute_kernel(features)
        self._cholesky = cholesky(covariance + self.noise * identity, lower=True)
        self._precision = cho_solve((self._cholesky, True), identity)
        self._coefficients = self._precision @ targets

    def predict(self, features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return (means, variances). Variances exclude noise, which is no reason to explore."""
        cross_covariance = self._compute_kernel(features).total
        prior_variances = self.amplitude + features**2 @ self.slopes + 1
        explained = (cross_covariance @ self._precision * cross_covariance).sum(axis=1)
        return cross_covariance @ self._coefficients, np.maximum(prior_variances - explained, 1e-6)

    def compute_negative_log_posterior(
        self, hyperparameters: np.ndarray, features: np.ndarray, targets: np.ndarray
    ) -> tuple[float, np.ndarray]:
        """Fit the process, and return (negative log posterior up to a constant, gradient)."""
        self.fit(hyperparameters, features, targets)
        quadratic_term = (targets @ self._coefficients + hyperparameters @ hyperparameters) / 2
        covariance_grad = (self._precision - np.outer(self._coefficients, self._coefficients)) / 2
        distance_grad = covariance_grad * self._matern_derivative
        row_sums = distance_grad.sum(axis=1)[:, None]
        weight_grad = 2 * features * (row_sums * features - distance_grad @ features)
        slope_grad = features * (covariance_grad @ features)
        log_value_grad = np.hstack([
            np.trace(covariance_grad) * (self.noise - _MIN_NOISE),
            (covariance_grad * self._matern).sum(),
            self._group_mask @ (weight_grad.sum(axis=0) * self.weights),
            self._group_mask @ (slope_grad.sum(axis=0) * self.slopes),
        ])  # fmt: skip
        value = quadratic_term + np.log(np.diag(self._cholesky)).sum()
        return value, log_value_grad @ self._prior_cholesky + hyperparameters

    def _compute_kernel(self, queries: np.ndarray) -> _Kernel:
        """Return the kernel between `queries` (rows) and the training points (columns)."""
        points, weights = self._features, self.weights
        squared_norms = (queries**2 @ weights)[:, None] + points**2 @ weights
        distance = np.sqrt(5 * np.maximum(squared_norms - 2 * queries * weights @ points.T, 0))
        decay = self.amplitude * np.exp(-distance)
        matern = decay * (1 + distance + distance**2 / 3)
        total = matern + queries * self.slopes @ points.T + 1
        return _Kernel(total, matern, -5 / 6 * decay * (1 + distance))
