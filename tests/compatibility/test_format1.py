"""Runs and bundles that commit 1a22a3e wrote must keep working, through the documented API.

tools/make_format1_fixtures.py describes the fixtures. Their images are no longer at the path that
the runs recorded, so every command that reads images also covers `--data` for a moved data set.
"""

import json
import shutil
import subprocess
import sys

import pytest
from torch.optim.optimizer import register_optimizer_step_post_hook

import edgenas
from tests.support.format1 import (
    compute_feature_means,
    extract_archive,
    get_deterministic_events,
    get_numeric_environment,
    hash_weights,
    index_by_file_name,
    limit_to_one_thread,
    read_events,
    read_json,
    simulate_latency,
    summarize_run,
)

CLASSIFIER_RUNS = ["edge", "timm", "supernet", "darts", "genotype"]
FINISHED_RUNS = [*CLASSIFIER_RUNS, "captioner"]
STOPPED_RUNS = [
    "edge-stopped-exploring",
    "edge-stopped-final",
    "supernet-stopped",
    "genotype-stopped",
    "captioner-stopped",
]
CLASSIFIER_BUNDLES = [
    *(f"{name}/bundle" for name in CLASSIFIER_RUNS),
    "edge/bundle-softmax",
    "edge/bundle-int8",
    "genotype/bundle-fp16",
]
BUNDLES = [*CLASSIFIER_BUNDLES, "captioner/bundle"]
EVENT_KINDS = {
    "baseline", "beliefs", "candidate", "checkpoint", "derived", "discarded", "epoch", "estimate",
    "explored", "export", "finalist", "finished", "infeasible", "inside", "ladder", "pilot", "plan",
    "probe", "promotion", "repaired", "resume", "rung", "searched", "stage", "start", "stopped",
    "supernet", "teacher", "teaching", "train", "trained", "winner",
}  # fmt: skip

# Keys of report.json, at any depth, whose values are measured anew by each export.
MEASURED_REPORT_KEYS = {
    "latency_ms", "latency_calls", "latency_drift", "meets_budget", "device", "runtime_version",
    "power_mode", "board", "export_memory", "largest_difference",
}  # fmt: skip

# Absolute tolerances for a prediction's score, by precision.
SCORE_TOLERANCES = {"fp32": 1e-3, "fp16": 1e-2, "int8": 3e-2}
# Rounding differs between CPU models and torch versions, and training amplifies the difference.
RESUMED_LOSS_TOLERANCE = 0.02


class Fixtures:
    """The extracted archive, which all tests share and none may modify."""

    def __init__(self, root):
        self.runs, self.data, self._expected = root / "runs", root / "data", root / "expected"
        self.queries = self.data / "queries"

    def get_image_directory(self, run_name):
        return self.data / ("photos" if run_name == "timm" else "colors")

    def read_expected(self, name):
        return read_json(self._expected / f"{name}.json")

    def read_expected_bundle(self, bundle):
        run_name, bundle_name = bundle.split("/")
        return self.read_expected(run_name)["bundles"][bundle_name]

    def copy_run(self, run_name, output_directory):
        return shutil.copytree(self.runs / run_name, output_directory / run_name)


@pytest.fixture(scope="module")
def fixtures(tmp_path_factory):
    return Fixtures(extract_archive(tmp_path_factory.mktemp("format1")))


@pytest.fixture(scope="module", autouse=True)
def single_thread():
    with limit_to_one_thread():
        yield


@pytest.fixture(scope="module")
def local_conditions(fixtures):
    """The measurement conditions of the cpu profile that differ between machines."""
    with simulate_latency():
        measurement = edgenas.measure(fixtures.runs / "edge/bundle", profile="cpu")
    return {name: measurement[name] for name in ("device", "runtime_version", "power_mode")}


def rewrite_conditions(run_directory, conditions):
    """Make the run appear to have begun on this machine, because a resume refuses any other."""
    log_path = run_directory / "events.jsonl"
    first_line, other_lines = log_path.read_text().split("\n", 1)
    start = json.loads(first_line)
    start["conditions"] |= conditions
    log_path.write_text(f"{json.dumps(start)}\n{other_lines}")


def resume_run(fixtures, run_directory):
    """Resume the run's last command with the function that the docs give for it."""
    images = fixtures.get_image_directory(run_directory.name)
    with simulate_latency():
        if run_directory.name.startswith("captioner"):
            return edgenas.train_captioner(run_directory, resume=True, images=images, quiet=True)
        if run_directory.name.startswith("genotype"):
            return edgenas.train(run_directory, resume=True, data=images, quiet=True)
        return edgenas.search(resume=run_directory, data=images, quiet=True)


def run_python(*arguments):
    """Run a Python subprocess, assert that it succeeds, and return its standard output."""
    command = [sys.executable, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    return result.stdout


def run_bundle_script(bundle_directory, images):
    output = run_python("-B", bundle_directory / "run.py", images, "--json")
    return map(json.loads, output.splitlines())


def list_checkpoint_steps(events):
    return [event["position"]["steps"] for event in events if event["event"] == "checkpoint"]


def list_files(directory):
    paths = (path for path in directory.rglob("*") if "__pycache__" not in path.parts)
    return sorted(str(path.relative_to(directory)) for path in paths)


def assert_contains(actual, expected, tolerance=0.0, ignored_keys=(), location="value"):
    """Compare JSON values. `actual` may have keys that the release did not write."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert key in actual, f"{location} has no key {key!r}"
            if key not in ignored_keys:
                assert_contains(actual[key], value, tolerance, ignored_keys, f"{location}.{key}")
    elif isinstance(expected, list):
        assert len(actual) == len(expected), location
        for index, value in enumerate(expected):
            assert_contains(actual[index], value, tolerance, ignored_keys, f"{location}[{index}]")
    elif isinstance(expected, float):
        assert actual == pytest.approx(expected, rel=tolerance, abs=tolerance), location
    else:
        assert actual == expected, location


def assert_bundle_predictions(predictions, expected_bundle):
    tolerance = SCORE_TOLERANCES[expected_bundle["options"].get("precision", "fp32")]
    actual = index_by_file_name(predictions)
    assert actual.keys() == expected_bundle["predictions"].keys()
    assert_contains(actual, expected_bundle["predictions"], tolerance)


def test_fixtures_cover_every_event_kind(fixtures):
    logs = fixtures.runs.rglob("*.jsonl")
    lines = (line for log in logs for line in log.read_text().splitlines())
    assert {json.loads(line)["event"] for line in lines} == EVENT_KINDS


@pytest.mark.parametrize("name", FINISHED_RUNS + STOPPED_RUNS)
def test_open_run_returns_recorded_candidates_and_front(fixtures, name):
    expected = fixtures.read_expected(name)
    summary = summarize_run(edgenas.open_run(fixtures.runs / name))
    assert summary == {key: expected[key] for key in ("candidates", "front")}


@pytest.mark.parametrize("name", FINISHED_RUNS)
def test_feature_extractor_loads_winner_weights(fixtures, name):
    expected = fixtures.read_expected(name)
    assert edgenas.open_run(fixtures.runs / name).winner.id == expected["winner"]
    assert_contains(compute_feature_means(fixtures.runs / name), expected["feature_means"], 1e-3)


@pytest.mark.parametrize("name", FINISHED_RUNS + STOPPED_RUNS)
def test_write_report_renders_run(fixtures, name, tmp_path):
    run_directory = fixtures.copy_run(name, tmp_path)
    page = edgenas.write_report(run_directory).read_text("utf-8")
    assert page.rstrip().endswith("</html>") and str(run_directory) in page
    for candidate in fixtures.read_expected(name)["candidates"]:
        assert candidate["summary"] in page
    assert read_events(run_directory) == read_events(fixtures.runs / name)


def test_report_command_renders_tensorrt_events(fixtures, tmp_path):
    page_path = tmp_path / "jetson.html"
    run_python("-m", "edgenas", "report", fixtures.runs / "jetson.jsonl", "--out", page_path)
    page = page_path.read_text("utf-8")
    assert "AGX Orin" in page and "MODE_30W" in page


@pytest.mark.parametrize("name", FINISHED_RUNS)
def test_resume_leaves_finished_run_unchanged(fixtures, name, tmp_path):
    run_directory = fixtures.copy_run(name, tmp_path)
    run = resume_run(fixtures, run_directory)
    assert run.winner.id == fixtures.read_expected(name)["winner"]
    for file_name in ("events.jsonl", "edgenas-run.json", "dataset.json"):
        original = (fixtures.runs / name / file_name).read_bytes()
        assert (run_directory / file_name).read_bytes() == original
    assert hash_weights(run) == hash_weights(edgenas.open_run(fixtures.runs / name))


@pytest.fixture(scope="module", params=STOPPED_RUNS)
def resumed(request, fixtures, local_conditions, tmp_path_factory):
    """A resumed copy of a stopped run, the events that it added, and the release's results."""
    run_directory = fixtures.copy_run(request.param, tmp_path_factory.mktemp("resumed"))
    rewrite_conditions(run_directory, local_conditions)
    old_events = read_events(run_directory)
    run = resume_run(fixtures, run_directory)
    events = read_events(run_directory)
    assert events[: len(old_events)] == old_events
    return run, events[len(old_events) :], fixtures.read_expected(request.param)["resumed"]


@pytest.mark.slow
def test_resume_continues_from_checkpoint(resumed):
    run, new_events, expected = resumed
    assert (new_events[0]["event"], new_events[-1]["event"]) == ("resume", "finished")
    # A supernet checkpoints after each epoch, so a restart would show as an earlier position.
    old_events = read_events(run.path)[: -len(new_events)]
    if any(event["event"] == "supernet" for event in old_events):
        assert list_checkpoint_steps(new_events)[0] > list_checkpoint_steps(old_events)[-1]
    # Only the first result is compared: after it, rounding can change the search's decisions.
    actual_event, expected_event = (
        next(event for event in events if event["event"] in ("epoch", "candidate"))
        for events in (new_events, expected["events"])
    )
    if expected_event["event"] == "candidate":
        exact_keys = ("event", "id", "architecture", "schedule")
        actual_losses, expected_losses = actual_event["score"], expected_event["score"]
    else:
        exact_keys = ("event", "epoch")
        actual_losses, expected_losses = actual_event, expected_event
    assert_contains(actual_event, {key: expected_event[key] for key in exact_keys}, 1e-9)
    for key in (key for key in expected_losses if key.endswith("loss")):
        assert actual_losses[key] == pytest.approx(expected_losses[key], rel=RESUMED_LOSS_TOLERANCE)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["edge-stopped-final", "genotype-stopped", "captioner-stopped"])
def test_resume_does_not_repeat_checkpointed_steps(fixtures, local_conditions, name, tmp_path):
    """Training is deterministic, so the results alone cannot show that a checkpoint was used."""

    def count_optimizer_steps(run_directory):
        rewrite_conditions(run_directory, local_conditions)
        optimizers = []
        with register_optimizer_step_post_hook(lambda optimizer, *_: optimizers.append(optimizer)):
            resume_run(fixtures, run_directory)
        return optimizers.count(optimizers[0])

    intact, restarted = (
        fixtures.copy_run(name, tmp_path / copy) for copy in ("intact", "restarted")
    )
    for checkpoint_path in restarted.glob("weights/checkpoint*"):
        checkpoint_path.unlink()
    checkpointed_steps = list_checkpoint_steps(read_events(intact))[-1]
    assert count_optimizer_steps(restarted) - count_optimizer_steps(intact) == checkpointed_steps


@pytest.mark.slow
def test_resumed_run_exports_and_predicts(resumed, fixtures):
    run, _, expected = resumed
    assert len(run.candidates) == len(expected["candidates"])
    assert not list(run.path.glob("weights/checkpoint*"))
    bundle = edgenas.export(run, data=fixtures.data / "colors", quiet=True)
    if bundle.report["task"] == "captioning":
        assert bundle.report["test_bleu"][0] > 80
    else:
        assert bundle.report["test_accuracy"] > 0.6
    predictions = index_by_file_name(edgenas.predict(bundle, fixtures.queries))
    assert predictions.keys() == expected["predictions"].keys()


@pytest.mark.slow
def test_resume_is_bit_identical_in_the_recorded_environment(resumed, fixtures):
    if get_numeric_environment() != fixtures.read_expected("environment"):
        pytest.skip("needs the CPU model and library versions that wrote the fixtures")
    run, new_events, expected = resumed
    # A stage's name is display text, and a resume records a stage again if it was renamed.
    actual_events, expected_events = (
        [event for event in events if event["event"] != "stage"]
        for events in (get_deterministic_events(new_events), expected["events"])
    )
    # The release counted only a captioner's encoder in these fields; the decoder now counts too.
    ignored_keys = ("macs", "stages") if run.path.name.startswith("captioner") else ()
    assert_contains(actual_events, expected_events, 1e-12, ignored_keys, "events")
    assert hash_weights(run) == expected["weights_sha256"]


@pytest.mark.slow
def test_resume_refuses_other_measurement_conditions(fixtures, local_conditions, tmp_path):
    run_directory = fixtures.copy_run("edge-stopped-final", tmp_path)
    rewrite_conditions(run_directory, local_conditions | {"device": "CPU: Other Model"})
    with pytest.raises(edgenas.EdgenasError, match="Other Model"):
        resume_run(fixtures, run_directory)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["edge", "supernet", "darts", "genotype", "captioner"])
def test_resume_retrains_damaged_weights_from_recorded_schedule(
    fixtures, local_conditions, name, tmp_path
):
    run_directory = fixtures.copy_run(name, tmp_path)
    rewrite_conditions(run_directory, local_conditions)
    # The shortest training is the least sensitive to rounding.
    original = min(edgenas.open_run(run_directory).candidates, key=lambda c: c.score.epochs)
    (run_directory / "weights" / original.weights).write_bytes(b"")
    run = resume_run(fixtures, run_directory)
    repaired = run.candidates[original.id]
    assert (run_directory / "weights" / repaired.weights).stat().st_size > 0
    assert repaired.score.epochs == pytest.approx(original.score.epochs)
    assert repaired.score.loss == pytest.approx(original.score.loss, abs=0.25)


@pytest.mark.slow
@pytest.mark.parametrize("name", CLASSIFIER_RUNS)
def test_train_continues_from_stored_weights(fixtures, name, tmp_path):
    run_directory = fixtures.copy_run(name, tmp_path)
    old_events, winner = read_events(run_directory), edgenas.open_run(run_directory).winner
    images = fixtures.get_image_directory(name)
    run = edgenas.train(run_directory, epochs=2, data=images, quiet=True)
    events = read_events(run_directory)
    assert events[: len(old_events)] == old_events
    new_events = events[len(old_events) :]
    next_command = 1 + max(event.get("command", 0) for event in old_events)
    assert {event["command"] for event in new_events} == {next_command}
    (result,) = (event for event in new_events if event["event"] in ("trained", "discarded"))
    assert result["id"] == run.winner.id == winner.id
    assert result["score"]["epochs"] == pytest.approx(winner.score.epochs + 2, abs=0.5)
    assert result["event"] == "discarded" or result["parent"] == winner.weights
    assert edgenas.export(run, data=images, quiet=True).report["candidate"] == winner.id


@pytest.mark.parametrize("name", ["edge", "supernet", "darts", "genotype"])
def test_measure_reads_stored_genotype_file(fixtures, name):
    report = read_json(fixtures.runs / name / "bundle/report.json")
    with simulate_latency():
        result = edgenas.measure(fixtures.runs / name / "genotype.json", classes=3, profile="cpu")
    assert (result["params"], result["macs"]) == (report["params"], report["macs"])


@pytest.mark.slow
def test_stored_run_is_an_encoder_for_a_new_captioner(fixtures, tmp_path):
    run = edgenas.train_captioner(
        fixtures.copy_run("edge", tmp_path),
        data=fixtures.data / "captions.txt",
        images=fixtures.data / "colors",
        out=tmp_path / "captioner",
        profile="cpu",
        decoder_size=16,
        epochs=1,
        quiet=True,
    )
    expected_means = fixtures.read_expected("edge")["feature_means"]
    assert_contains(compute_feature_means(run.path), expected_means, 1e-3)


def test_captioner_run_gives_recorded_captions(fixtures):
    captions = index_by_file_name(edgenas.caption(fixtures.runs / "captioner", fixtures.queries))
    assert_contains(captions, fixtures.read_expected("captioner")["captions"], 1e-3)


def test_captioner_run_gives_recorded_evaluation(fixtures):
    evaluation = edgenas.evaluate_captioner(
        fixtures.runs / "captioner", images=fixtures.data / "colors", quiet=True
    )
    assert_contains(evaluation, fixtures.read_expected("captioner")["evaluation"], 1e-3)


@pytest.mark.parametrize("bundle", BUNDLES)
def test_predict_reads_old_bundle(fixtures, bundle):
    predictions = edgenas.predict(fixtures.runs / bundle, fixtures.queries)
    assert_bundle_predictions(predictions, fixtures.read_expected_bundle(bundle))


@pytest.mark.parametrize("bundle", BUNDLES)
def test_predict_command_reads_old_bundle(fixtures, bundle):
    output = run_python(
        "-m", "edgenas", "predict", fixtures.runs / bundle, fixtures.queries, "--json"
    )
    predictions = map(json.loads, output.splitlines())
    assert_bundle_predictions(predictions, fixtures.read_expected_bundle(bundle))


@pytest.mark.parametrize("bundle", BUNDLES)
def test_old_bundle_runs_its_own_script(fixtures, bundle):
    predictions = run_bundle_script(fixtures.runs / bundle, fixtures.queries)
    assert_bundle_predictions(predictions, fixtures.read_expected_bundle(bundle))


def test_runner_classes_read_old_bundles(fixtures):
    image_path = fixtures.queries / "green-0.png"
    label, score = edgenas.Classifier(fixtures.runs / "edge/bundle").classify(image_path)
    expected = fixtures.read_expected_bundle("edge/bundle")["predictions"][image_path.name]
    assert_contains({"label": label, "score": score}, expected, 1e-3)
    caption = edgenas.Captioner(fixtures.runs / "captioner/bundle").caption(image_path)
    expected = fixtures.read_expected_bundle("captioner/bundle")["predictions"][image_path.name]
    assert_contains({"caption": caption.text, "score": caption.score}, expected, 1e-3)


@pytest.mark.parametrize("bundle", CLASSIFIER_BUNDLES)
def test_measure_reads_old_bundle(fixtures, bundle):
    expected = fixtures.read_expected_bundle(bundle)
    with simulate_latency():
        result = edgenas.measure(fixtures.runs / bundle, profile="cpu")
    assert (result["params"], result["macs"]) == (expected["params"], expected["macs"])
    assert result["precision"] == expected["options"].get("precision", "fp32")
    assert result["latency_ms"]["p50"] > 0


@pytest.mark.slow
def test_measure_command_reads_old_captioner_encoder(fixtures):
    bundle_directory = fixtures.runs / "captioner/bundle"
    model_path = bundle_directory / "encoder.onnx"
    output = run_python("-m", "edgenas", "measure", model_path, "--profile", "cpu", "--json")
    expected = read_json(bundle_directory / "report.json")["graphs"]["encoder"]
    assert json.loads(output)["macs"] == expected["macs"]


@pytest.mark.slow
@pytest.mark.parametrize("bundle", BUNDLES)
def test_export_replaces_old_bundle_with_an_equivalent_one(fixtures, bundle, tmp_path):
    run_name, _ = bundle.split("/")
    run_directory, bundle_directory = fixtures.copy_run(run_name, tmp_path), tmp_path / bundle
    expected = fixtures.read_expected_bundle(bundle)
    # A bundle that has been used also holds its runner's bytecode.
    run_python("-m", "compileall", "-q", bundle_directory / "edgenas_runner")
    images = fixtures.get_image_directory(run_name)
    edgenas.export(
        run_directory, out=bundle_directory, data=images, quiet=True, **expected["options"]
    )

    assert_bundle_predictions(edgenas.predict(bundle_directory, fixtures.queries), expected)
    assert_bundle_predictions(run_bundle_script(bundle_directory, fixtures.queries), expected)
    ignored_keys = MEASURED_REPORT_KEYS | {"edgenas_version", "format"}
    if "precision" in expected["options"]:
        # At a reduced precision, another runtime version can change a borderline test image.
        ignored_keys |= {"accuracy_by_precision", "test_accuracy", "test_accuracy_interval"}
        ignored_keys |= {"test_confusion", "test_recall_by_class"}
    for file_name in ("report.json", "bundle.json"):
        old_values = read_json(fixtures.runs / bundle / file_name)
        new_values = read_json(bundle_directory / file_name)
        assert_contains(new_values, old_values, 1e-6, ignored_keys, file_name)


@pytest.mark.slow
def test_export_leaves_no_file_of_the_old_runner(fixtures, tmp_path):
    run_directory, images = fixtures.copy_run("edge", tmp_path), fixtures.data / "colors"
    replaced = edgenas.export(run_directory, data=images, quiet=True)
    fresh = edgenas.export(run_directory, data=images, out=tmp_path / "fresh", quiet=True)
    assert replaced.path == run_directory / "bundle"
    assert list_files(replaced.path) == list_files(fresh.path)
