"""Properties that every knowledge source must have."""

import pytest

from tests.support.cultural import (
    SOURCES,
    collect_proposals,
    compute_back_heavy_latency,
    compute_error,
    compute_front_heavy_latency,
    create_fitted_search,
)


@pytest.mark.parametrize("source", SOURCES)
def test_source_affects_proposals(source):
    def ask_probes(sources):
        search = create_fitted_search(sources=sources)
        return [search.ask_probe() for _ in range(25)]

    with_source, without_source = ask_probes(None), ask_probes(set(SOURCES) - {source})
    assert source in {proposal.source for proposal in with_source}
    assert source not in {proposal.source for proposal in without_source}
    assert {p.genotype for p in with_source} != {p.genotype for p in without_source}


@pytest.mark.parametrize("source", SOURCES)
def test_source_responds_to_latency(source):
    """With errors held fixed, the source raises the genes that add the least latency."""
    for latency, sign in [(compute_front_heavy_latency, 1), (compute_back_heavy_latency, -1)]:
        means = collect_proposals(
            create_fitted_search(latency=latency, latency_budget_ms=14), source
        ).mean(axis=0)
        assert sign * (means[3:].mean() - means[:3].mean()) > 0.5


@pytest.mark.parametrize("source", SOURCES)
def test_source_responds_to_error(source):
    """With latencies held fixed, the source moves a cheap gene towards a lower error."""

    def compute_gene_mean(sign):
        search = create_fitted_search(
            lambda genes: compute_error(genes) - sign * genes[5], latency_budget_ms=20
        )
        return collect_proposals(search, source)[:, 5].mean()

    assert compute_gene_mean(1) > compute_gene_mean(-1) + 0.5
