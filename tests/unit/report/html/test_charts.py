from hypothesis import given
from hypothesis import strategies as st

from edgenas.report.html.charts import downsample


@given(st.integers(1, 300), st.integers(2, 50))
def test_downsample_keeps_both_ends_without_duplicates(count, max_count):
    sample = downsample(range(count), max_count)
    assert (sample[0], sample[-1], len(set(sample))) == (0, count - 1, min(count, max_count))
