"""CA-NAS searches and trainings through the public API, with real training.

tests/unit/workflows/search covers the search policy on a fake executor.
"""

import json
import math
import shutil

import pytest

import edgenas
from edgenas import EdgenasError
from edgenas.execution.job_trainer import JobTrainer
from edgenas.training.recipes import Recipe
from edgenas.training.trainer import MIN_TRAINING_S
from edgenas.workflows.overheads import SHUTDOWN_RESERVE_S
from edgenas.workflows.resources import create_host_guard
from tests.support.crashes import match_event, simulate_crash
from tests.support.datasets import write_class_images
from tests.support.latency import simulate_device
from tests.support.memory import GIB
from tests.support.runs import QUICK_SEARCH, read_events

pytestmark = pytest.mark.slow


@pytest.fixture
def copied_run(finished_run, tmp_path):
    return shutil.copytree(finished_run.path, tmp_path / "run")


def test_search_trains_and_records_a_winner(finished_run):
    winner = finished_run.winner
    assert len(read_events(finished_run, "candidate")) == 3
    epochs = [event["epoch"] for event in read_events(finished_run, "epoch")]
    assert epochs == pytest.approx([1, 2, 3, 4], abs=0.2)
    assert winner.final and winner.score.error < 0.1
    assert winner.score.epochs == pytest.approx(2 + 4, abs=0.3)
    assert winner.id in {event["id"] for event in read_events(finished_run, "finalist")}
    assert json.loads((finished_run.path / "genotype.json").read_text()) == winner.architecture


def test_search_on_fashion_mnist_improves_at_each_stage_and_is_accurate(tmp_path, monkeypatch):
    simulate_device(monkeypatch)
    options = QUICK_SEARCH | {"evaluations": 5, "epochs": 2.1, "final_epochs": 3}
    run = edgenas.search(latency_budget=0.3, out=tmp_path / "run", **options)
    first_losses = {event["id"]: event["score"]["loss"] for event in read_events(run, "candidate")}
    promotions = read_events(run, "promotion")
    assert {event["id"] for event in promotions} == set(
        sorted(first_losses, key=first_losses.get)[:3]
    )
    for event in promotions:
        assert event["score"]["epochs"] == pytest.approx(2.1, abs=0.05)
        assert event["score"]["loss"] < first_losses[event["id"]]
    assert run.winner.final and run.winner.latency.p50 <= 0.3
    assert run.winner.score.loss < min(event["score"]["loss"] for event in promotions)
    # About 0.85. It is 0.73 with a thirtieth of the learning rates, and 0.66 without Muon's steps.
    assert edgenas.export(run, quiet=True).report["test_accuracy"] > 0.8


def test_search_rejects_an_unreachable_budget_with_the_lowest_latency(
    color_dataset, tmp_path, monkeypatch
):
    simulate_device(monkeypatch, lambda model, careful: 0.25)
    with pytest.raises(EdgenasError, match=r"fastest in the space takes 0\.25 ms"):
        edgenas.search(data=color_dataset, latency_budget=0.2, out=tmp_path / "run", **QUICK_SEARCH)
    assert not (tmp_path / "run").exists()


def test_search_scores_are_independent_of_the_test_split(tmp_path, monkeypatch):
    simulate_device(monkeypatch)
    scores = []
    for seed in (1, 2):
        data = tmp_path / f"data{seed}"
        write_class_images(data / "train", 20)
        write_class_images(data / "test", 5 * seed, seed=seed)
        run = edgenas.search(data=data, out=tmp_path / f"run{seed}", **QUICK_SEARCH)
        scores.append([candidate.score for candidate in run.candidates])
    assert scores[0] == scores[1]


def test_search_records_a_diverged_candidate_and_continues(color_dataset, tmp_path, monkeypatch):
    original_initialize, mean_offsets = Recipe.initialize, iter([math.nan])

    def initialize(self, model, examples):
        original_initialize(self, model, examples)
        model.normalise.mean += next(mean_offsets, 0)

    simulate_device(monkeypatch)
    monkeypatch.setattr(Recipe, "initialize", initialize)
    options = QUICK_SEARCH | {"latency_budget": 1, "final_epochs": 0}
    run = edgenas.search(data=color_dataset, out=tmp_path / "run", **options)
    assert [event["cause"] for event in read_events(run, "infeasible")] == ["divergence"]
    assert len(run.candidates) == 3 and not run.winner.final


def test_interrupted_search_prints_the_resume_command_and_exports_a_candidate(
    color_dataset, tmp_path, monkeypatch, capsys
):
    simulate_device(monkeypatch)
    run_path = tmp_path / "run"
    with pytest.raises(KeyboardInterrupt), simulate_crash(match_event("winner"), KeyboardInterrupt):
        edgenas.search(data=color_dataset, latency_budget=1, out=run_path, **QUICK_SEARCH)
    assert f"edgenas search --resume {run_path}" in capsys.readouterr().err
    with pytest.raises(EdgenasError, match="no winner"):
        edgenas.export(run_path)
    assert edgenas.export(run_path, candidate=0, quiet=True).report["candidate"] == 0


def test_search_gives_the_remaining_time_to_the_final_training(
    color_dataset, tmp_path, monkeypatch
):
    """This uses the real clock, so it bounds the planned duration, which load cannot increase."""
    simulate_device(monkeypatch)
    limit_s = 10
    run = edgenas.search(
        profile="cpu", data=color_dataset, time=limit_s, out=tmp_path / "run", quiet=True
    )
    (trained,), (finished,) = read_events(run, "trained"), read_events(run, "finished")
    remaining_s = limit_s - read_events(run, "winner")[0]["elapsed_s"]
    assert run.winner.final and trained["schedule"]["fill_time"]
    assert trained["schedule"]["seconds"] <= max(remaining_s, MIN_TRAINING_S)
    assert finished["elapsed_s"] > 0.9 * (limit_s - SHUTDOWN_RESERVE_S)


def test_train_creates_a_run_from_a_genotype_file(finished_run, color_dataset, tmp_path):
    genotype_path = finished_run.path / "genotype.json"
    run = edgenas.train(
        genotype_path, data=color_dataset, profile="cpu", epochs=6, out=tmp_path / "run", quiet=True
    )
    assert run.winner.architecture == finished_run.winner.architecture
    assert run.winner.score.epochs == pytest.approx(6, abs=0.3)
    assert edgenas.export(run, quiet=True).report["test_accuracy"] > 0.9


def test_train_discards_weights_that_score_worse(finished_run, copied_run, monkeypatch, capsys):
    original_run = JobTrainer.run

    def run_job(self, job, callbacks):
        result = original_run(self, job, callbacks)
        score = result.score.model_copy(update={"error": 0.9, "ranking_key": 3, "loss": 3})
        return result.model_copy(update={"score": score})

    monkeypatch.setattr(JobTrainer, "run", run_job)
    assert edgenas.train(copied_run, epochs=1, quiet=True).winner == finished_run.winner
    (discarded,) = read_events(copied_run, "discarded")
    assert (discarded["command"], discarded["id"]) == (1, finished_run.winner.id)
    assert discarded["score"]["error"] == 0.9
    assert read_events(copied_run, "trained") == read_events(finished_run, "trained")
    assert "the earlier weights are kept" in capsys.readouterr().err


def test_train_data_option_carries_over_to_later_commands(color_dataset, tmp_path, monkeypatch):
    simulate_device(monkeypatch)
    data = shutil.copytree(color_dataset, tmp_path / "data")
    run = edgenas.search(data=data, out=tmp_path / "run", **QUICK_SEARCH | {"evaluations": 1})
    moved_data = data.rename(tmp_path / "moved")
    with pytest.raises(EdgenasError, match="pass their directory as --data"):
        edgenas.train(run, epochs=1, quiet=True)
    edgenas.train(run, data=moved_data, epochs=1, quiet=True)
    edgenas.train(run, epochs=1, quiet=True)
    requests = [event["request"] for event in read_events(run, "train")]
    assert [request["data"] for request in requests] == [str(moved_data)] * 2
    assert edgenas.export(run, quiet=True).report["test_accuracy"] > 0.9


def test_train_memory_budget_carries_over_to_later_commands(copied_run, monkeypatch):
    budget_bytes, export_budgets = 64 * GIB, []
    edgenas.train(copied_run, memory_budget="64GiB", epochs=1, quiet=True)
    edgenas.train(copied_run, epochs=1, quiet=True)
    budgets = [event["memory"]["budget_bytes"] for event in read_events(copied_run, "finished")]
    assert budgets[0] != budget_bytes and budgets[1:] == [budget_bytes] * 2

    def create_guard(profile, budget_bytes):
        export_budgets.append(budget_bytes)
        return create_host_guard(profile, budget_bytes)

    monkeypatch.setattr("edgenas.workflows.export.create_host_guard", create_guard)
    edgenas.export(copied_run, quiet=True)
    assert set(export_budgets) == {budget_bytes}
