"""Searches and trainings with --preset."""

import pytest

import edgenas
from edgenas.workflows.presets import PRESETS
from tests.support.latency import simulate_device
from tests.support.runs import read_events
from tests.support.spaces import DARTS_V2_PATH


@pytest.mark.slow
@pytest.mark.parametrize("command", ["search", "train"])
def test_preset_sets_the_final_network_and_its_recipe(
    color_dataset, tmp_path, monkeypatch, command
):
    simulate_device(monkeypatch)
    preset, final_size = PRESETS["pdarts-cifar10"], {"cells": 2, "channels": 6}
    small_preset = preset._replace(network=preset.network | final_size)
    monkeypatch.setitem(PRESETS, "pdarts-cifar10", small_preset)
    options = {"preset": "pdarts-cifar10", "profile": "cpu", "epochs": 3, "quiet": True}
    options |= {"data": color_dataset, "max_images": 60, "out": tmp_path / "run"}
    if command == "search":
        run = edgenas.search(cells=3, channels=4, final_epochs=3, **options)
    else:
        run = edgenas.train(DARTS_V2_PATH, **final_size, **options)
    assert run.winner.architecture.items() >= small_preset.network.items()
    schedule = read_events(run, "candidate")[0]["schedule"]
    assert (schedule["batch_size"], schedule["paper"]) == (128, preset.recipe.model_dump())
    final_epochs = [event for event in read_events(run, "epoch") if "id" in event]
    augmentations = {(event["mirror"], event["shift"], event["erase"]) for event in final_epochs}
    assert augmentations == {(True, 1 / 8, 1 / 2)}
