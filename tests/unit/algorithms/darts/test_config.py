import math

import pytest

from edgenas.algorithms.darts.config import SUPERNET_CONFIGS


def test_ecopronas_phases_match_the_paper():
    phases = SUPERNET_CONFIGS["ecopronas"].list_phases()
    growth_epochs = [
        epoch for epoch, phase in enumerate(phases, 1) if phase.layout_update == "prune_and_grow"
    ]
    assert growth_epochs == list(range(6, 57, 5))
    assert [phase.name for phase in phases[56:]] == ["recovery"] * 4 + ["refinement"] * 5


def test_pdarts_phases_match_the_paper():
    config = SUPERNET_CONFIGS["pdarts"]
    last_stage = config.list_phases()[50:]
    assert [config.get_stage_depth(stage) for stage in range(3)] == [5, 11, 17]
    assert [phase.updates_architecture for phase in last_stage] == [False] * 10 + [True] * 15
    dropouts = [
        0.7 * ((24 - epoch) / 25 if epoch < 10 else math.exp(-0.2 * (epoch - 10)))
        for epoch in range(25)
    ]
    assert [phase.skip_dropout for phase in last_stage] == pytest.approx(dropouts)
    assert last_stage[0].learning_rate == 0.025


def test_darts_updates_the_architecture_in_every_phase():
    assert all(phase.updates_architecture for phase in SUPERNET_CONFIGS["darts"].list_phases())
