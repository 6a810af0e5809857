import itertools

from hypothesis import given
from hypothesis import strategies as st

from edgenas.report.html.candidates import NetworkCost, find_largest_inversion


@given(st.lists(st.builds(NetworkCost, st.floats(1, 3), st.integers(1, 6)), max_size=8))
def test_find_largest_inversion_matches_exhaustive_search(costs):
    ratios = [
        slow.latency_ms / fast.latency_ms
        for slow, fast in itertools.permutations(costs, 2)
        if slow.macs <= fast.macs
    ]
    max_ratio = max(ratios, default=1)
    if pair := find_largest_inversion(costs):
        assert pair[0].latency_ms / pair[1].latency_ms == max_ratio
    else:
        assert max_ratio < 1.151
