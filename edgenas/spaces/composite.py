"""A search space over both a backbone and a head."""

import functools
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from edgenas.core.errors import EdgenasError
from edgenas.core.records import Architecture, Gene, Genotype
from edgenas.spaces.base import HEAD_KEY, ArchitectureSpec, Space, remove_head
from edgenas.spaces.registry import parse_architecture

HeadConfig = dict[str, Any]
"""A head in JSON form, complete without its genes."""


class HeadSpace(Protocol):
    """A family of heads, addressed by genotypes. A fixed head has no genes."""

    @property
    def genes(self) -> Sequence[Gene]:
        """The genes, whose names must differ from the backbone's. Use the prefix "head."."""

    @property
    def work_families(self) -> Sequence[str]:
        """The family of each workload entry, as in `Space`."""

    def sample_genotype(self, rng: np.random.Generator) -> Genotype:
        """Sample a genotype from the prior over good heads."""

    def get_smallest_genotype(self) -> Genotype:
        """Return the genotype of the fastest head."""

    def get_default_genotype(self) -> Genotype:
        """Return the genotype of the head that seed and baseline networks have."""

    def get_config(self, genotype: Genotype) -> HeadConfig:
        """Return the head in JSON form. Genotypes give distinct configs with the same keys."""

    def compute_descriptors(self, genotype: Genotype) -> Sequence[float]:
        """Return a few cheap numeric features, possibly none, that correlate with quality."""

    def estimate_workload(
        self, config: HeadConfig, backbone_spec: ArchitectureSpec
    ) -> Sequence[float]:
        """Return the head's amounts of work, in the order of `work_families`.

        `backbone_spec.list_feature_maps()` gives the shapes of the head's inputs.
        """


class CompositeSpace:
    """Implements `Space` by appending a head's genes, descriptors and workload to a backbone's.

    An architecture holds the head's config under "head". An empty config is omitted, so a head
    without options leaves the backbone space's architectures unchanged.
    """

    def __init__(self, backbone_space: Space, head_space: HeadSpace) -> None:
        backbone_names = {gene.name for gene in backbone_space.genes}
        if duplicates := [gene.name for gene in head_space.genes if gene.name in backbone_names]:
            raise ValueError(f"head_space and backbone_space both have the genes {duplicates}")
        self.backbone_space, self.head_space = backbone_space, head_space
        self.genes: Sequence[Gene] = [*backbone_space.genes, *head_space.genes]
        self.work_families: Sequence[str] = (
            *backbone_space.work_families,
            *head_space.work_families,
        )
        self.value_probabilities: Sequence[np.ndarray] | None = None
        if backbone_space.value_probabilities is not None:
            uniform = (np.full(gene.size, 1 / gene.size) for gene in head_space.genes)
            self.value_probabilities = [*backbone_space.value_probabilities, *uniform]
        self._get_head_workload = functools.lru_cache(2**15)(self._compute_head_workload)

    def canonicalize(self, genotype: Genotype) -> Genotype:
        backbone, head = self._split_genotype(genotype)
        return (*self.backbone_space.canonicalize(backbone), *head)

    def sample_genotype(self, rng: np.random.Generator) -> Genotype:
        return (*self.backbone_space.sample_genotype(rng), *self.head_space.sample_genotype(rng))

    def compute_descriptors(self, genotype: Genotype) -> Sequence[float]:
        backbone, head = self._split_genotype(genotype)
        return (
            *self.backbone_space.compute_descriptors(backbone),
            *self.head_space.compute_descriptors(head),
        )

    def get_depth(self, genotype: Genotype) -> float | None:
        return self.backbone_space.get_depth(self._split_genotype(genotype)[0])

    def get_workload(self, genotype: Genotype) -> Sequence[float]:
        backbone, _ = self._split_genotype(genotype)
        return [*self.backbone_space.get_workload(backbone), *self._get_head_workload(genotype)]

    def estimate_workload(self, architecture: Architecture) -> Sequence[float] | None:
        config = architecture.get(HEAD_KEY, {})
        default_config = self.head_space.get_config(self.head_space.get_default_genotype())
        if config.keys() != default_config.keys():
            return None
        backbone_workload = self.backbone_space.estimate_workload(remove_head(architecture))
        if backbone_workload is None:
            return None
        backbone_spec = parse_architecture(architecture)
        try:
            head_workload = self.head_space.estimate_workload(config, backbone_spec)
        except EdgenasError:  # the backbone lacks a stride that this head reads
            return None
        return [*backbone_workload, *head_workload]

    def list_smallest_genotypes(self) -> list[Genotype]:
        head = self.head_space.get_smallest_genotype()
        return [(*backbone, *head) for backbone in self.backbone_space.list_smallest_genotypes()]

    def list_seed_genotypes(self) -> list[list[Genotype]]:
        return [
            self._append_default_head(series)
            for series in self.backbone_space.list_seed_genotypes()
        ]

    def list_baseline_genotypes(self) -> list[list[Genotype]]:
        return [
            self._append_default_head(series)
            for series in self.backbone_space.list_baseline_genotypes()
        ]

    def create_spec(self, genotype: Genotype) -> ArchitectureSpec:
        return self.backbone_space.create_spec(self._split_genotype(genotype)[0])

    def get_architecture(self, genotype: Genotype) -> Architecture:
        backbone, head = self._split_genotype(genotype)
        architecture = self.backbone_space.get_architecture(backbone)
        config = self.head_space.get_config(head)
        return architecture | {HEAD_KEY: config} if config else architecture

    def _split_genotype(self, genotype: Genotype) -> tuple[Genotype, Genotype]:
        """Return the backbone's genotype and the head's."""
        backbone_gene_count = len(self.backbone_space.genes)
        return genotype[:backbone_gene_count], genotype[backbone_gene_count:]

    def _append_default_head(self, backbones: Sequence[Genotype]) -> list[Genotype]:
        head = self.head_space.get_default_genotype()
        return [(*backbone, *head) for backbone in backbones]

    def _compute_head_workload(self, genotype: Genotype) -> Sequence[float]:
        if not self.head_space.work_families:
            return ()
        config = self.head_space.get_config(self._split_genotype(genotype)[1])
        return self.head_space.estimate_workload(config, self.create_spec(genotype))
