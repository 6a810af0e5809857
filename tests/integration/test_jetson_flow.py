"""`search --profile jetson-agx`, `export --trt` and `doctor`, with doubles for the hardware."""

import json
import shutil
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from scipy.special import softmax

import edgenas
from edgenas import Classifier, EdgenasError
from edgenas.algorithms.darts.config import SUPERNET_CONFIGS
from edgenas.api.doctor import diagnose_machine
from edgenas.api.results import Run
from edgenas.device.detection import detect_machine
from edgenas.measurement import board_monitor
from edgenas.measurement.backends import subprocess_proxy
from edgenas.runner.self_check import create_check_images
from edgenas.training.step.plan import PlanRules
from edgenas.workflows.search import op_latency, probing
from edgenas.workflows.search.build_budget import BuildBudget, require_time_for_builds
from edgenas.workflows.search.exploration import Explorer
from tests.support.hardware import AGX_ORIN, POWER_MODE_FILE, TensorRTDouble, write_tree
from tests.support.runs import QUICK_SEARCH, read_events

BUDGET_MS = 2.2
JETSON_SEARCH = QUICK_SEARCH | {"profile": "jetson-agx", "latency_budget": BUDGET_MS}
COPY_MS = 0.1
"""The time that the double takes to copy an input and an output."""
QUICK_LEVEL, FULL_LEVEL = 2, 5
"""TensorRT's optimization levels for a probe and for a finalist or an export."""


class JetsonSearch(NamedTuple):
    run: Run
    builds: list[dict]
    cache_directory: Path


def simulate_board(root, patch):
    """Make `root` the system files of an AGX Orin that trains on the CPU, and return `root`."""
    patch.setattr(detect_machine, "__defaults__", (write_tree(root, AGX_ORIN),))
    patch.setattr(
        "edgenas.training.step.plan.create_plan_rules", lambda profile, machine: PlanRules()
    )
    # The double's clock is simulated, so its timings return almost immediately.
    patch.setattr(subprocess_proxy, "_POLL_S", 0.005)
    patch.setattr(board_monitor, "_POWER_LAG_S", 0)
    return root


def list_build_levels(builds):
    return [build["level"] for build in builds]


@pytest.fixture(scope="module")
def jetson_search(color_dataset, tmp_path_factory):
    directory = tmp_path_factory.mktemp("jetson")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("EDGENAS_CACHE", str(directory / "cache"))
        patch.setattr(probing, "_MAX_INITIAL_BUILDS", 6)
        simulate_board(directory / "root", patch)
        double = TensorRTDouble(directory, patch)
        double.inject_faults(None, None, None, "crash")
        run = edgenas.search(data=color_dataset, out=directory / "run", **JETSON_SEARCH)
        double.unload()
        return JetsonSearch(run, double.list_builds(), directory / "cache")


@pytest.fixture
def board_root(jetson_search, tensorrt, tmp_path, monkeypatch):
    """The system files of a board whose cache holds the builds of `jetson_search`."""
    cache_directory = shutil.copytree(jetson_search.cache_directory, tmp_path / "cache")
    monkeypatch.setenv("EDGENAS_CACHE", str(cache_directory))
    return simulate_board(tmp_path / "root", monkeypatch)


@pytest.fixture
def run_directory(jetson_search, board_root, tmp_path):
    return shutil.copytree(jetson_search.run.path, tmp_path / "run")


@pytest.mark.slow
def test_search_builds_few_engines_and_measures_its_winner(jetson_search):
    run, builds, _ = jetson_search
    assert run.winner.final and run.winner.latency.p50 <= BUDGET_MS
    assert len(builds) <= 11 < len(read_events(run, "estimate"))
    finalist_count = len(read_events(run, "finalist"))
    probe_count = len(builds) - finalist_count
    assert list_build_levels(builds) == [QUICK_LEVEL] * probe_count + [FULL_LEVEL] * finalist_count
    assert [build["earlier_timings"] for build in builds[:3]] == [0, 1, 2]
    assert len({build["pid"] for build in builds}) == len(builds)
    (failure,) = read_events(run, "infeasible")
    assert failure["cause"] == "build" and "crashed" in failure["reason"]
    for event in read_events(run, "probe", "finalist"):
        latency = event["latency"]
        assert latency["p50"] == pytest.approx(latency["gpu"]["compute_ms"] + COPY_MS)
        assert latency["board"].items() >= {"power_mode": "MODE_30W", "clock_mhz": 408}.items()
    assert all(member.latency for member in run.front)


@pytest.mark.slow
def test_export_writes_a_verified_engine_and_its_report(run_directory, tensorrt, color_dataset):
    bundle = edgenas.export(run_directory, trt=True, quiet=True)
    report = json.loads((bundle.path / "report.json").read_text())
    assert (report["runtime"], report["precision"]) == ("tensorrt", "fp16")
    assert "AGX Orin" in report["device"] and report["power_mode"] == "MODE_30W"
    assert report["meets_budget"] is True and report["test_accuracy"] > 0.9
    median_ms, gpu = report["latency_ms"]["p50"], report["gpu"]
    assert median_ms == pytest.approx(edgenas.open_run(run_directory).winner.latency.p50)
    assert gpu["cuda_graph"] and gpu["energy_mj"] == pytest.approx(12 * median_ms)
    assert report["paced"]["latency_ms"]["p50"] == pytest.approx(median_ms)
    assert report["search"]["latency_model"]["unseen_measurements"] >= 2
    markdown = (bundle.path / "report.md").read_text()
    for text in ("GPU time", "mJ per inference", "At 30 frames/s", "408 MHz", "unseen measurement"):
        assert text in markdown

    assert Classifier(bundle).runtime == "tensorrt"
    assert {result["label"] for result in edgenas.predict(bundle, color_dataset / "red")} == {"red"}
    assert list_build_levels(tensorrt.list_builds()) == [FULL_LEVEL]

    cpu_report = edgenas.export(run_directory, quiet=True).report
    assert (cpu_report["runtime"], cpu_report["meets_budget"]) == ("onnxruntime", None)
    assert not (bundle.path / "model.engine").exists()


@pytest.mark.slow
def test_softmax_engine_returns_the_softmax_of_the_logits_at_every_batch_size(
    run_directory, tmp_path
):
    options, max_batch = {"precision": "int8", "quiet": True}, 4
    bundle = edgenas.export(run_directory, trt=True, softmax=True, max_batch=max_batch, **options)
    assert bundle.report["accuracy_by_precision"]["int8"]["test"] > 0.9
    assert bundle.report["max_batch"] == max_batch
    classifier = Classifier(bundle)
    assert (classifier.runtime, classifier.max_batch) == ("tensorrt", max_batch)

    pixels = create_check_images(classifier.input_size)
    logits_classifier = Classifier(edgenas.export(run_directory, out=tmp_path / "raw", **options))
    expected = softmax(logits_classifier.compute_check_outputs(pixels), axis=1)
    assert np.ptp(expected, axis=0).max() > 0.1, "the rows must differ, to detect a wrong order"
    # The last size needs two calls of the engine.
    for batch_size in range(1, max_batch + 2):
        probabilities = classifier.compute_check_outputs(pixels[:batch_size])
        assert probabilities.shape == (batch_size, 3) and probabilities.min() >= 0
        np.testing.assert_allclose(probabilities.sum(axis=1), 1, atol=1e-5)
        np.testing.assert_allclose(probabilities, expected[:batch_size], atol=1e-4)
        scores = [result.score for result in classifier.classify_batch(pixels[:batch_size])]
        assert scores == pytest.approx(expected[:batch_size].max(axis=1), abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "slowdown", "message"),
    [
        ("wrong", 1, "The engine disagrees with PyTorch"),
        ("error", 1, "Error Code 10"),
        (None, 3, f"in MODE_30W, over the budget of {BUDGET_MS} ms"),
    ],
)
def test_export_writes_no_bundle_for_a_wrong_failed_or_slow_engine(
    run_directory, tensorrt, fault, slowdown, message
):
    tensorrt.configure(slowdown=slowdown)
    tensorrt.inject_faults(fault)
    with pytest.raises(EdgenasError, match=message):
        edgenas.export(run_directory, trt=True, quiet=True)
    assert not (run_directory / "bundle").exists()


@pytest.mark.slow
def test_export_warns_of_another_power_mode_for_an_untimed_candidate(
    jetson_search, run_directory, board_root, capsys
):
    untimed_id = next(
        candidate.id for candidate in jetson_search.run.candidates if candidate.latency is None
    )
    write_tree(board_root, {POWER_MODE_FILE: "pmode:0000"})
    edgenas.export(run_directory, trt=True, candidate=untimed_id, latency_budget=50, quiet=True)
    assert "power mode MODE_30W, and this export in MAXN" in capsys.readouterr().err


@pytest.mark.slow
def test_search_reuses_cached_builds_and_requires_one_power_mode(
    board_root, tensorrt, color_dataset, tmp_path, monkeypatch
):
    monkeypatch.setattr(probing, "_MAX_INITIAL_BUILDS", 0)
    # `_show_warnings` runs between the exploration and the finalist's build.
    monkeypatch.setattr(
        Explorer,
        "_show_warnings",
        lambda self: write_tree(board_root, {POWER_MODE_FILE: "pmode:0000"}),
    )
    out = tmp_path / "later"
    options = JETSON_SEARCH | {"data": color_dataset, "seed": 1, "evaluations": 1, "out": out}
    with pytest.raises(EdgenasError, match=r"was MODE_30W and is now MAXN.*--resume"):
        edgenas.search(**options)
    assert len(read_events(out, "start")[0]["earlier"]) >= 5
    assert list_build_levels(tensorrt.list_builds()) == [FULL_LEVEL], "no probe needs a build"
    with pytest.raises(EdgenasError, match="power mode was MODE_30W and is now MAXN"):
        edgenas.search(resume=True, **options)
    write_tree(board_root, AGX_ORIN)
    assert edgenas.search(resume=True, **options).winner.latency.p50 <= BUDGET_MS


@pytest.mark.slow
def test_search_leaves_no_run_if_the_first_build_fails(
    board_root, tensorrt, color_dataset, tmp_path
):
    tensorrt.configure(version="10.13.3.9")
    tensorrt.inject_faults("error")
    with pytest.raises(EdgenasError, match="Error Code 10"):
        edgenas.search(data=color_dataset, out=tmp_path / "run", **JETSON_SEARCH)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("build_s", [5, 45, 120])
def test_build_budget_limits_total_time_and_reserves_finalist_builds(build_s):
    budget = BuildBudget(3600, build_s, spent_s=build_s)
    while budget.can_build_probe(1):
        budget.record_build(build_s, careful=False)
    assert budget.build_count >= 3 and budget.remaining_finalist_count >= 2
    while budget.remaining_finalist_count:
        budget.record_build(2 * build_s, careful=True)
    assert budget.spent_s <= 3600 / 3
    with pytest.raises(EdgenasError, match="Pass --time"):
        require_time_for_builds(5 * build_s, build_s)


@pytest.mark.slow
def test_doctor_reports_the_board_and_advises_pinning_clocks(tensorrt, tmp_path, monkeypatch):
    simulate_board(tmp_path, monkeypatch)
    diagnosis = diagnose_machine()
    assert not diagnosis.problems and "jetson_clocks" in diagnosis.advice[0]
    expected = {
        "JetPack": "6.2 (L4T 36.4.3)",
        "Power mode": "MODE_30W",
        "Power": "12.0 W",
        "Timing": "tensorrt 10.3.0, fp16",
    }
    assert diagnosis.findings.items() >= expected.items()


@pytest.mark.slow
def test_doctor_reports_cpu_torch_and_tensorrt_outside_the_venv(tmp_path, monkeypatch):
    files = AGX_ORIN | {"usr/lib/python3.10/dist-packages/tensorrt/__init__.py": ""}
    monkeypatch.setattr(detect_machine, "__defaults__", (write_tree(tmp_path, files),))
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    if detect_machine().has_tensorrt:
        pytest.skip("TensorRT is installed")
    diagnosis = diagnose_machine()
    torch_problem, tensorrt_problem = diagnosis.problems
    assert "CUDA build of torch" in torch_problem and "python3-libnvinfer" in tensorrt_problem
    assert "--system-site-packages" in diagnosis.advice[0]


@pytest.mark.slow
def test_supernet_search_fits_op_latencies_from_engines(
    color_dataset, board_root, tensorrt, tmp_path, monkeypatch
):
    sample_count, budget_ms = 2, 50
    monkeypatch.setattr(op_latency, "_TENSORRT_SAMPLE_COUNT", sample_count)
    monkeypatch.setattr(probing, "_MAX_INITIAL_BUILDS", 0)
    one_epoch_config = SUPERNET_CONFIGS["ecopronas"].model_copy(update={"epochs": 1})
    monkeypatch.setitem(SUPERNET_CONFIGS, "ecopronas", one_epoch_config)
    options = JETSON_SEARCH | {"space": "darts", "cells": 1, "channels": 4, "max_images": 60}
    options |= {"evaluations": 2, "final_epochs": 0, "latency_budget": budget_ms}
    run = edgenas.search(data=color_dataset, out=tmp_path / "run", **options)

    op_model = read_events(run, "start")[0]["op_prices"]
    assert op_model["limit_ms"] == pytest.approx(0.97 * budget_ms)
    assert min(op_model["prices_ms"]) >= 0 and sum(op_model["prices_ms"]) > 0
    build_costs = read_events(run, "inside")[0]["builds"]
    assert 0 < build_costs["build_s"] <= build_costs["spent_s"]
    levels, finalists = list_build_levels(tensorrt.list_builds()), read_events(run, "finalist")
    assert levels[:sample_count] == [QUICK_LEVEL] * sample_count
    # The supernet's own derived network gets one full build too.
    assert levels.count(FULL_LEVEL) == len(finalists) + 1
    assert len(read_events(run, "estimate")) > len(levels)
    assert len(run.candidates) == 2
    latency = run.winner.latency
    (finalist,) = (event for event in finalists if event["id"] == run.winner.id)
    assert latency.p50 == finalist["latency"]["p50"] <= budget_ms
    assert latency.p50 == pytest.approx(latency.gpu.compute_ms + COPY_MS)
    assert finalist["predicted_ms"] == pytest.approx(latency.p50, rel=0.5)


@pytest.mark.slow
def test_pretrained_search_builds_engines_for_its_winner_and_baseline(
    color_dataset, tiny_backbones, board_root, tmp_path, monkeypatch
):
    monkeypatch.setattr(probing, "_MAX_INITIAL_BUILDS", 0)
    budget_ms = 50
    options = JETSON_SEARCH | {"space": f"timm:{tiny_backbones[1]}", "max_images": 60}
    options |= {"evaluations": 2, "epochs": 1, "final_epochs": 1, "latency_budget": budget_ms}
    run = edgenas.search(data=color_dataset, out=tmp_path / "run", **options)
    report = edgenas.export(run, trt=True, quiet=True).report
    assert report["meets_budget"] is True and report["latency_budget_ms"] == budget_ms
    assert report["latency_ms"]["p50"] == pytest.approx(run.winner.latency.p50)
    assert report["gpu"]["compute_ms"] == pytest.approx(run.winner.latency.gpu.compute_ms)
    assert (report["params"], report["macs"]) == (run.winner.params, run.winner.macs)

    baseline = report["baseline"]
    candidate = run.state.candidates[baseline["candidate"]]
    assert candidate.architecture["backbone"] == str(tiny_backbones[1])
    finalists = {event["id"]: event["latency"] for event in read_events(run, "finalist")}
    assert baseline["latency_p50_ms"] == finalists[candidate.id]["p50"] <= budget_ms
    assert baseline["gpu_ms"] == pytest.approx(baseline["latency_p50_ms"] - COPY_MS)
    assert (baseline["params"], baseline["macs"]) == (candidate.params, candidate.macs)
