"""Supernet searches through the public API."""

import itertools
import json
import re

import numpy as np
import pytest

import edgenas
from edgenas import EdgenasError
from edgenas.algorithms.darts.config import SUPERNET_CONFIGS
from edgenas.algorithms.darts.engine import SupernetSearch
from edgenas.algorithms.darts.records import SupernetSearchSetup
from edgenas.training import trainer
from edgenas.workflows.search import op_latency
from tests.support.crashes import get_deterministic_events, run_with_repeated_crashes
from tests.support.fake_executor import FakeTime
from tests.support.latency import simulate_device
from tests.support.runs import read_events
from tests.support.supernets import INPUT_SIZE, TASK, create_config, create_random_setup
from tests.support.training import create_resources

SMALL_SEARCH = {
    "profile": "cpu",
    "cells": 3,
    "channels": 4,
    "batch_size": 24,
    "max_images": 60,
    "quiet": True,
}


@pytest.fixture
def node_count_device(monkeypatch):
    """A device whose latency follows the node count, and is a third higher when timed carefully."""
    simulate_device(
        monkeypatch, lambda model, careful: len(model.graph.node) / (75 if careful else 100)
    )
    monkeypatch.setattr(op_latency, "_SAMPLE_COUNT", 5)


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["darts", "pdarts", "xnas"])
def test_search_logs_its_epochs_and_selects_a_winner(color_dataset, tmp_path, algorithm):
    options = SMALL_SEARCH | {"algorithm": algorithm, "epochs": 3, "final_epochs": 0}
    run = edgenas.search(data=color_dataset, out=tmp_path / "run", **options)
    epochs = read_events(run, "epoch")
    assert [(event["epoch"], event["steps"]) for event in epochs] == [(1, 2), (2, 2), (3, 2)]
    mixtures = [np.array(event["mixtures"], float) for event in epochs]
    assert all(np.allclose(np.nansum(mixture, axis=-1), 1, atol=0.01) for mixture in mixtures)
    live_counts = [set(np.isfinite(mixture).sum(axis=-1).flat) for mixture in mixtures]
    expected = {"darts": [{8}] * 3, "pdarts": [{8}, {5}, {3}], "xnas": [{8}, *live_counts[1:]]}
    assert live_counts == expected[algorithm]
    assert bool(epochs[-1]["pruned"]) == (algorithm == "xnas")
    assert not run.winner.final and run.winner.latency.p50 > 0
    assert (run.path / "genotype.txt").read_text().startswith("Genotype(normal=[('")
    page_data = json.loads(re.search('id="contents">(.*?)</', run.report_path.read_text())[1])
    reductions = [cell["reduces"] for cell in page_data["replay"]["frames"][-1]["cells"]]
    assert reductions == [cell["reduces"] for cell in epochs[-1]["cells"]]


@pytest.mark.slow
def test_ecopronas_grows_within_its_parameter_count_and_resumes_exactly(
    color_dataset, tmp_path, monkeypatch
):
    simulate_device(monkeypatch)
    options = SMALL_SEARCH | {"algorithm": "ecopronas", "cells": 6, "epochs": 5, "final_epochs": 1}
    run = edgenas.search(data=color_dataset, out=tmp_path / "uninterrupted", **options)
    epochs = [event for event in read_events(run, "epoch") if "phase" in event]
    assert [event["phase"] for event in epochs] == ["architecture", *["recovery"] * 3, "refinement"]
    assert max(event["params"] for event in epochs) == epochs[0]["params"]
    assert len(epochs[0]["pruned"]) == 3 * 6
    for before, after in itertools.pairwise(epochs):
        assert len(after["cells"]) == len(before["cells"]) + len(before["grown"])
        assert all(
            after["mixtures"][table][edge][op] is None for table, edge, op in before["pruned"]
        )
    assert len(run.winner.architecture["cells"]) == len(epochs[-1]["cells"]) > 6
    assert read_events(run, "candidate")[0]["parent"].startswith("supernet-")

    monkeypatch.setattr(trainer, "CHECKPOINT_INTERVAL_S", 0)
    resumed_run, attempt_count = run_with_repeated_crashes(
        range(7, 14), data=color_dataset, out=tmp_path / "resumed", **options
    )
    assert attempt_count > 2
    assert get_deterministic_events(resumed_run) == get_deterministic_events(run)
    assert edgenas.export(run, quiet=True).report["macs"] == run.winner.macs


@pytest.mark.slow
def test_supernet_search_skips_steps_to_complete_its_epochs_within_its_time():
    time, epochs, step_count = FakeTime(), [], 4 * 8
    start_s = time.now_s

    def advance_time(*progress):
        time.now_s += 1

    config = create_config("darts", epochs=4, cells=1, channels=2, nodes=2, batch_size=4)
    setup = SupernetSearchSetup(config=config, input_size=INPUT_SIZE, seconds=step_count / 2)
    callbacks = trainer.TrainingCallbacks(on_step=advance_time, on_epoch=epochs.append)
    result = SupernetSearch(
        setup, TASK, create_random_setup(64), create_resources(), callbacks, get_time_s=time
    ).run()
    # The time advances between steps, so the search cannot predict the last one.
    assert time.now_s - start_s == pytest.approx(setup.seconds, abs=1)
    assert [event.epoch for event in epochs] == [1, 2, 3, 4]
    assert result.step_fraction == pytest.approx(0.5, abs=0.1)


@pytest.mark.slow
def test_search_gives_half_its_time_to_the_supernet_and_warns_of_skipped_steps(
    color_dataset, tmp_path, monkeypatch, capsys
):
    """This uses the real clock, so it bounds the planned durations, which load cannot increase."""
    simulate_device(monkeypatch)
    limit_s = 10
    options = SMALL_SEARCH | {"algorithm": "darts", "cells": 1, "batch_size": 2, "max_images": None}
    run = edgenas.search(data=color_dataset, time=limit_s, out=tmp_path / "run", **options)
    (supernet,), (trained,) = read_events(run, "supernet"), read_events(run, "trained")
    assert supernet["seconds"] == pytest.approx((limit_s - supernet["elapsed_s"]) / 2, abs=0.5)
    remaining_s = limit_s - read_events(run, "searched")[0]["elapsed_s"]
    assert trained["schedule"]["seconds"] <= max(remaining_s, trainer.MIN_TRAINING_S)
    assert trained["schedule"]["fill_time"] and run.winner.final
    assert "of the supernet's steps" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.usefixtures("node_count_device")
def test_winner_meets_the_budget_when_op_latencies_are_underestimated(color_dataset, tmp_path):
    options = SMALL_SEARCH | {"algorithm": "xnas", "epochs": 1, "final_epochs": 0}
    run = edgenas.search(data=color_dataset, latency_budget=1.1, out=tmp_path / "run", **options)
    first, *_, last = read_events(run, "derived")
    assert first["predicted_ms"] < 1.1 < first["latency"]["p50"]
    assert run.winner.architecture == last["architecture"]
    assert 0.8 < run.winner.latency.p50 < 1.1 == run.state.latency_budget_ms
    with pytest.raises(EdgenasError, match=r"No network of 3 cells.*Lower --cells"):
        edgenas.search(data=color_dataset, latency_budget=0.1, out=tmp_path / "rejected", **options)
    assert not (tmp_path / "rejected").exists()


@pytest.mark.slow
@pytest.mark.usefixtures("node_count_device")
def test_ca_nas_searches_subnets_and_resumes_exactly(color_dataset, tmp_path, monkeypatch):
    short_config = SUPERNET_CONFIGS["ecopronas"].model_copy(update={"epochs": 2})
    monkeypatch.setitem(SUPERNET_CONFIGS, "ecopronas", short_config)
    options = SMALL_SEARCH | {"space": "darts", "evaluations": 3, "epochs": 1, "final_epochs": 1}
    options |= {"latency_budget": 1.6, "data": color_dataset}
    run = edgenas.search(out=tmp_path / "uninterrupted", **options)
    candidates, (searched,) = read_events(run, "candidate"), read_events(run, "searched")
    assert candidates[0]["architecture"] == read_events(run, "derived")[-1]["architecture"]
    origins = {(event["parent"], event["score"]["epochs"]) for event in candidates}
    assert origins == {(searched["file"], 0)}
    assert len({event["score"]["loss"] for event in candidates}) == 3
    assert 0 in [event["id"] for event in read_events(run, "promotion")]
    assert run.winner.latency.p50 <= 1.6 and run.winner.score.epochs > 0

    resumed_run, attempt_count = run_with_repeated_crashes(
        range(9, 18), out=tmp_path / "resumed", **options
    )
    assert attempt_count > 2
    assert get_deterministic_events(resumed_run) == get_deterministic_events(run)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"algorithm": "xnas", "space": "edge"}, "searches the darts space"),
        ({"algorithm": "xnas", "evaluations": 3}, "--evaluations does not apply"),
        ({"cells": 3}, "need --space darts"),
        ({"preset": "pdarts"}, "one of darts-cifar10, "),
        ({"preset": "demonstration", "algorithm": "xnas"}, "is for ecopronas, not .*xnas"),
        ({"preset": "darts-cifar10", "latency_budget": 1}, "takes no latency budget"),
    ],
)
def test_search_rejects_options_of_another_algorithm(options, message):
    with pytest.raises(EdgenasError, match=message):
        edgenas.search(profile="cpu", **options)
