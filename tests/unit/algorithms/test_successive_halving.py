import pytest

from edgenas.algorithms.successive_halving import HalvingSchedule, rank_candidates
from edgenas.core.records import Candidate, Score


def test_from_last_rung_omits_rungs_with_too_few_images():
    assert HalvingSchedule.from_last_rung(9, train_count=50_000).epochs == (1, 3, 9)
    assert HalvingSchedule.from_last_rung(9, train_count=1_000).epochs == (3, 9)


def test_list_rungs_promotes_a_quarter_and_then_three():
    assert HalvingSchedule.from_first_rung(1).list_rungs(32) == [(8, 2), (3, 6)]


@pytest.mark.parametrize(("epochs", "expected_depths"), [(0.4, [6, 4, 30]), (20, [4, 6, 30])])
def test_rank_candidates_applies_depth_correction_at_low_epochs(epochs, expected_depths):
    fields = {"architecture": {}, "summary": "", "params": 1, "macs": 1, "weights": ""}
    score_fields = {"error": 0.3, "standard_error": 0.1, "loss": 1, "images": 9, "epochs": epochs}
    candidates = [
        Candidate(
            id=depth,
            score=Score(ranking_key=ranking_key, **score_fields),
            latency=None,
            stages=[],
            **fields,
        )
        for depth, ranking_key in [(4, 1.22), (6, 1.24), (30, 1.4)]
    ]
    ranked = rank_candidates(candidates, get_depth=lambda candidate: candidate.id)
    assert [candidate.id for candidate in ranked] == expected_depths
