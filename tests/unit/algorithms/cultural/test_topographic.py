"""Topographic knowledge."""

import numpy as np

from tests.support.cultural import (
    collect_proposals,
    compute_front_heavy_latency,
    create_fitted_search,
)


def test_propose_targets_sparse_regions():
    search = create_fitted_search()
    regions = search.beliefs.topographic.regions
    assert sum(region.count for region in regions) == 30
    edges = [region.max_ms for region in regions[:-1]]
    region_indices = np.searchsorted(
        edges, [compute_front_heavy_latency(g) for g in collect_proposals(search, "topographic")]
    )
    counts = np.array([region.count for region in regions])
    assert counts[region_indices].mean() < (counts**2).sum() / counts.sum()
