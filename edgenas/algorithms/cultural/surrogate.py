"""A regression model over genotypes, with uncertainty estimates."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from edgenas.algorithms.cultural.encoding import KIND_VARIANCES, Encoding
from edgenas.algorithms.cultural.gaussian_process import GaussianProcess
from edgenas.algorithms.cultural.problem import Problem
from edgenas.core.records import Genotype

MAX_TRAINING_POINTS = 200
"""Callers pass no more to `Surrogate.fit`, so that a fit's cost does not grow with the search."""
_REOPTIMIZE_GROWTH_FACTOR = 1.25


class HyperparameterState(NamedTuple):
    """The only state that persists between fits. Runs store it as a list, in this order."""

    next_optimization_count: int = 0
    values: Sequence[float] = ()


class Surrogate:
    """A Gaussian process over encoded genotypes.

    Descriptors are informative in some spaces and misleading in others, so their weights are among
    the optimized hyperparameters.
    """

    def __init__(self, problem: Problem) -> None:
        self._encoding = Encoding(problem)
        self.hyperparameter_state = HyperparameterState()

    def fit(
        self, genotypes: Sequence[Genotype], targets: np.ndarray, observation_count: int
    ) -> None:
        """Fit to a subset of `observation_count` observations.

        Hyperparameters are reoptimized whenever `observation_count` has grown by a fixed factor.
        """
        self._mean, self._std = targets.mean(), targets.std() or 1.0
        features = self._encoding.fit_transform(genotypes)
        standardized = (targets - self._mean) / self._std
        self._process = GaussianProcess(self._encoding.groups, self._encoding.kinds, KIND_VARIANCES)
        values = np.array(self.hyperparameter_state.values or self._process.default_hyperparameters)
        if observation_count >= self.hyperparameter_state.next_optimization_count:
            values = self._process.optimize_hyperparameters(values, features, standardized)
            next_count = int(observation_count * _REOPTIMIZE_GROWTH_FACTOR) + 1
            self.hyperparameter_state = HyperparameterState(next_count, values.tolist())
        self._process.fit(values, features, standardized)

    def predict(self, genotypes: Sequence[Genotype]) -> tuple[np.ndarray, np.ndarray]:
        """Return (means, standard deviations)."""
        mean, variance = self._process.predict(self._encoding.transform(genotypes))
        return self._mean + self._std * mean, self._std * np.sqrt(variance)
