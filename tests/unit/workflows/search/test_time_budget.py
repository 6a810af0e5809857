import math

import pytest

from edgenas.core.clock import Clock
from edgenas.workflows.search.time_budget import TimeBudget, TrainingCostSample
from tests.support.fake_executor import FakeTime


def create_time_budget(limit_s, train_count, seconds_per_image, macs=1e9):
    """Return a budget that has one cost sample, from a network of 0.1 ms."""
    clock = Clock(FakeTime())
    clock.limit_s = limit_s
    time_budget = TimeBudget(clock, train_count=train_count, final_epochs=None)
    time_budget.record_cost(TrainingCostSample(0.1, seconds_per_image, macs))
    return time_budget


def test_affordable_latency_is_proportional_to_the_time_limit():
    def compute_latency_ms(limit_s):
        return create_time_budget(limit_s, 10_000, 2e-4).compute_affordable_latency_ms()

    assert compute_latency_ms(6000) == pytest.approx(10 * compute_latency_ms(600), rel=0.01)
    assert compute_latency_ms(None) == math.inf


def test_affordable_latency_of_small_networks_grows_with_the_square_root_of_the_time_limit():
    def compute_latency_ms(limit_s, macs=5e6):
        return create_time_budget(limit_s, 50_000, 4e-4, macs).compute_affordable_latency_ms()

    assert compute_latency_ms(400) == pytest.approx(2 * compute_latency_ms(100), rel=0.01)
    for limit_s in (10, 100):
        assert 1 < compute_latency_ms(limit_s) / compute_latency_ms(limit_s, macs=1e9) <= 10.01
    assert compute_latency_ms(6000) == compute_latency_ms(6000, macs=1e9)


def test_short_time_limit_reduces_the_candidate_count_before_the_images_per_candidate():
    image_counts, candidate_counts = {}, {}
    for limit_s in (60, 300, 3600):
        time_budget = create_time_budget(limit_s, 50_000, 1e-4)
        time_budget.reserve_final_training(0.1)
        image_counts[limit_s] = time_budget.compute_affordable_images(0.1, evaluations=None)
        total_images = time_budget.compute_affordable_images(0.1, evaluations=1)
        candidate_counts[limit_s] = total_images / image_counts[limit_s]
    assert image_counts[60] < image_counts[300] == 18_000 < image_counts[3600]
    assert (candidate_counts[60], candidate_counts[3600]) == pytest.approx((14, 36), rel=0.01)
    assert candidate_counts[60] < candidate_counts[300] < candidate_counts[3600]
