import math

from hypothesis import given
from hypothesis import strategies as st

from edgenas.training.step.plan import PlanRules
from edgenas.training.step.plan_enumeration import PlanEnumerator
from tests.support.memory import MIB
from tests.support.training_steps import create_footprint


@given(
    st.lists(st.tuples(st.floats(0.1, 4), st.floats(0, 20)), min_size=1, max_size=12),
    st.integers(2, 512),
    st.floats(1, 20_000),
    st.booleans(),
)
def test_find_fastest_respects_memory_and_batch_norm_limits(
    block_sizes_mib, batch_size, available_mib, has_batch_norm
):
    footprint = create_footprint(*zip(*block_sizes_mib, strict=True), has_batch_norm)
    enumerator = PlanEnumerator(footprint, PlanRules(), batch_size)
    peak_bytes, available_bytes = footprint.compute_peak_bytes(), available_mib * MIB
    estimate = enumerator.find_fastest(available_bytes)
    if estimate is None:
        assert enumerator.find_smallest().live_bytes > available_bytes
        return
    assert estimate.micro_batch_size * peak_bytes[estimate.checkpointed_blocks] <= available_bytes
    micro_batch_count = math.ceil(batch_size / estimate.micro_batch_size)
    if has_batch_norm and micro_batch_count > 1:
        min_size = batch_size // micro_batch_count
        assert min_size >= 8
        preferred_size = math.ceil(batch_size / max(batch_size // 16, 1))
        assert min_size >= 16 or preferred_size * min(peak_bytes) > available_bytes
    assert enumerator.find_fastest(2 * available_bytes) <= estimate


def test_find_fastest_splits_then_checkpoints_then_uses_fewer_than_16_images():
    enumerator = PlanEnumerator(create_footprint([1] * 10, [8] * 10), PlanRules(), 128)
    estimates = [enumerator.find_fastest(mib * MIB) for mib in (20_000, 5000, 1500, 400, 250)]
    sizes = [estimate.micro_batch_size for estimate in estimates]
    assert sizes[0] == 128 > sizes[1] > min(sizes[2:4]) >= 16 > sizes[4] >= 8
    counts = [estimate.checkpointed_blocks for estimate in estimates]
    assert counts[0] == counts[1] == 0 < counts[2] < counts[3]
