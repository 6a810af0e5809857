"""Encoding of genotypes as features for a regression model."""

import functools
from collections import Counter
from collections.abc import Sequence

import numpy as np

from edgenas.algorithms.cultural.problem import Problem
from edgenas.core.records import Genotype

# The relative prior variance of each kind of feature. Descriptors carry domain knowledge.
KIND_VARIANCES = {"gene": 1.0, "count": 1.0, "descriptor": 20.0}
_INDEX_STD = 0.35


class Encoding:
    """Encodes a genotype as gene indices, one-hot gene values, value counts and descriptors.

    Unordered genes of equal size often select from one list, such as a cell's operations. A value
    then has a similar effect in all of those genes, which a model can learn from the value's count.
    """

    def __init__(self, problem: Problem) -> None:
        self._describe = functools.lru_cache(2**14)(problem.describe) if problem.describe else None
        self._sizes = np.array([gene.size for gene in problem.genes])
        nominal = [i for i, gene in enumerate(problem.genes) if not gene.ordered and gene.size > 2]
        choices = [(index, value) for index in nominal for value in range(self._sizes[index])]
        self._one_hot_genes, self._one_hot_values = np.array(choices, int).reshape(-1, 2).T
        keys = [(self._sizes[index], value) for index, value in choices]
        repeated_keys = [key for key, count in Counter(keys).items() if count > 1]
        matches = [[key == repeated_key for repeated_key in repeated_keys] for key in keys]
        self._count_matrix = np.reshape(matches, (len(choices), len(repeated_keys))).astype(float)
        # Callers need not mark a gene as ordered, so a nominal gene's index keeps a small weight.
        index_scales = np.where(np.isin(range(len(self._sizes)), nominal), 1, _INDEX_STD)
        probabilities = self._count_matrix.T / self._sizes[self._one_hot_genes]
        count_scales = np.sqrt((probabilities * (1 - probabilities)).sum(axis=1))
        self._gene_scales = np.hstack([index_scales, np.ones(len(choices)), count_scales])

    def fit_transform(self, genotypes: Sequence[Genotype]) -> np.ndarray:
        """Set the feature means and descriptor scales from `genotypes`, and return the features."""
        columns = self._compute_raw_features(genotypes)
        stds = columns[:, len(self._gene_scales) :].std(axis=0)
        self._means = columns.mean(axis=0)
        self._scales = np.hstack([self._gene_scales, np.where(stds > 1e-9, stds, 1)])
        gene_count, count_columns = len(self._sizes), self._count_matrix.shape[1]
        self.kinds = ["gene"] * gene_count + ["count"] * count_columns + ["descriptor"] * len(stds)
        """The kind of each group of columns."""
        self.groups = np.hstack(
            [range(gene_count), self._one_hot_genes, np.arange(gene_count, len(self.kinds))]
        )
        """The group index of each column."""
        return (columns - self._means) / self._scales

    def transform(self, genotypes: Sequence[Genotype]) -> np.ndarray:
        """Return the features, with the means and scales of the last `fit_transform`."""
        return (self._compute_raw_features(genotypes) - self._means) / self._scales

    def _compute_raw_features(self, genotypes: Sequence[Genotype]) -> np.ndarray:
        values = np.array(genotypes)
        one_hot = values[:, self._one_hot_genes] == self._one_hot_values
        columns = [values / np.maximum(self._sizes - 1, 1), one_hot, one_hot @ self._count_matrix]
        if self._describe:
            descriptors = np.array([self._describe(genotype) for genotype in genotypes], float)
            columns.append(descriptors.reshape(len(values), -1))
        return np.hstack(columns)
