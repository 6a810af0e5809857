"""Adaptive selection of knowledge sources."""

import pytest

from edgenas.algorithms.cultural.source_selection import SourceSelector
from tests.support.cultural import SOURCES


def test_probabilities_follow_success_rate_with_lower_bound():
    selector = SourceSelector(SOURCES)
    for name in SOURCES * 50:
        is_success = name in ("domain", "history")
        selector.record_outcome(
            name, is_success=is_success, relative_cost=4 if name == "history" else 1
        )
    probabilities = selector.compute_probabilities()
    assert probabilities["domain"] > probabilities["history"] > probabilities["normative"] >= 0.1
    assert sum(probabilities.values()) == pytest.approx(1)
