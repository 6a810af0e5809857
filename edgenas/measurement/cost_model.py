"""A latency model for search spaces that can itemize a network's workload."""

from collections.abc import Sequence

import numpy as np
from scipy.optimize import least_squares

from edgenas.core.records import Architecture, Genotype
from edgenas.spaces.base import Space

# The prior fraction of a typical network's latency that each family of workload terms takes.
_PRIOR_FRACTIONS = {"macs": 0.6, "calls": 0.15, "values": 0.1}
_DEFAULT_PRIOR_FRACTION = 0.02
_PRIOR_SAMPLE_COUNT = 32
# Standard deviations in log space: of the device's speed, a family's coefficient, a term's
# coefficient within its family, and the part of a measurement that the model cannot explain.
_DEVICE_STD, _FAMILY_STD, _TERM_STD, _NOISE_STD = 10.0, 1.5, 0.7, 0.04


class WorkloadLatencyModel:
    """Latency as a linear function of a network's workload terms, with positive coefficients.

    Unlike a generic regressor, this form extrapolates from a few networks to far larger ones.
    The coefficients have a log-normal prior that correlates the terms in a family, so a few
    measurements are enough. The fit is the posterior's mode, and its curvature the uncertainty.
    """

    def __init__(
        self, space: Space, prior_measurements: Sequence[tuple[Architecture, float]] = ()
    ) -> None:
        """`prior_measurements` are (architecture, ms) pairs from this device.

        Architectures from outside `space` are ignored.
        """
        self._compute_workload = space.get_workload
        self._prior_workloads, self._prior_latencies_ms = [], []
        for architecture, latency_ms in prior_measurements:
            if workload := space.estimate_workload(architecture):
                self._prior_workloads.append(workload)
                self._prior_latencies_ms.append(latency_ms)
        self.prior_measurement_count = len(self._prior_workloads)

        families = sorted(set(space.work_families))
        membership = np.equal.outer(np.array(space.work_families, object), families).astype(float)
        rng = np.random.default_rng(0)
        sample = [space.sample_genotype(rng) for _ in range(_PRIOR_SAMPLE_COUNT)]
        family_workloads = self._stack_workloads(sample).mean(axis=0) @ membership
        fractions = [_PRIOR_FRACTIONS.get(family, _DEFAULT_PRIOR_FRACTION) for family in families]
        self._prior_mean = membership @ np.log(fractions / np.maximum(family_workloads, 1))
        family_covariance = _FAMILY_STD**2 * membership @ membership.T
        prior_covariance = family_covariance + _TERM_STD**2 * np.eye(len(membership))
        self._whitening = np.linalg.inv(np.linalg.cholesky(prior_covariance + _DEVICE_STD**2))

    def fit(self, genotypes: Sequence[Genotype], latencies_ms: np.ndarray) -> None:
        """Fit the coefficients to these measurements and the prior measurements."""
        workloads = np.array(
            [*self._prior_workloads, *map(self._compute_workload, genotypes)], float
        )
        log_latencies = np.log([*self._prior_latencies_ms, *latencies_ms])

        def compute_log_errors(log_coefficients: np.ndarray) -> np.ndarray:
            return np.log(workloads @ np.exp(log_coefficients)) - log_latencies

        prior_mean = self._prior_mean - compute_log_errors(self._prior_mean).mean()

        def compute_residuals(log_coefficients: np.ndarray) -> np.ndarray:
            return np.append(
                compute_log_errors(log_coefficients) / _NOISE_STD,
                self._whitening @ (log_coefficients - prior_mean),
            )

        def compute_jacobian(log_coefficients: np.ndarray) -> np.ndarray:
            fractions = _compute_latency_fractions(workloads, np.exp(log_coefficients))
            return np.vstack([fractions / _NOISE_STD, self._whitening])

        mode = least_squares(
            compute_residuals, prior_mean, compute_jacobian, method="lm", ftol=1e-4, x_scale=1.0
        ).x
        self.latency_coefficients_ms, self._jacobian = np.exp(mode), compute_jacobian(mode)
        mean_squared_error = float(np.mean(compute_log_errors(mode) ** 2))
        self._variance_inflation = max(mean_squared_error / _NOISE_STD**2, 1)

    def predict(self, genotypes: Sequence[Genotype]) -> np.ndarray:
        """Return each genotype's latency in ms."""
        return self._stack_workloads(genotypes) @ self.latency_coefficients_ms

    def compute_covariance(self, genotypes: Sequence[Genotype]) -> np.ndarray:
        """Return the covariance matrix of the predictions' relative errors."""
        fractions = _compute_latency_fractions(
            self._stack_workloads(genotypes), self.latency_coefficients_ms
        )
        posterior = fractions @ np.linalg.solve(self._jacobian.T @ self._jacobian, fractions.T)
        return self._variance_inflation * (posterior + _NOISE_STD**2 * np.eye(len(fractions)))

    def _stack_workloads(self, genotypes: Sequence[Genotype]) -> np.ndarray:
        return np.array([self._compute_workload(genotype) for genotype in genotypes], float)


def _compute_latency_fractions(workloads: np.ndarray, coefficients_ms: np.ndarray) -> np.ndarray:
    """Return each term's fraction of each network's latency."""
    times_ms = workloads * coefficients_ms
    return times_ms / times_ms.sum(axis=1, keepdims=True)
