"""Domain knowledge."""

import numpy as np

from tests.support.cultural import compute_front_heavy_latency, create_fitted_search


def test_repair_latency_brings_genotypes_within_bounds():
    domain, rng = create_fitted_search().beliefs.domain, np.random.default_rng(0)
    repaired = domain.repair_latency([(4, 3, 3, 4, 4, 4)] * 20, 0, 18, rng)
    assert domain.predict_latencies_ms(repaired).max() <= 18
    assert 12 < np.median([compute_front_heavy_latency(genes) for genes in repaired]) <= 18
