"""`edgenas.export` of a classifier in ONNX Runtime, and `edgenas.predict` on its bundle."""

import json
import shutil

import numpy as np
import onnx
import onnxruntime
import pytest
from PIL import Image

import edgenas
from edgenas import EdgenasError
from edgenas.report.render import print_sections
from edgenas.report.sections import build_bundle_sections
from edgenas.runs.directory import RunDirectory
from tests.support.careful_timing import shorten_careful_timing
from tests.support.datasets import write_class_images
from tests.support.runs import QUICK_SEARCH, read_events

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def short_timing(monkeypatch):
    shorten_careful_timing(monkeypatch)


@pytest.fixture
def run(finished_run, tmp_path):
    return edgenas.open_run(shutil.copytree(finished_run.path, tmp_path / "run"))


@pytest.fixture(scope="module")
def bundle(finished_run, tmp_path_factory):
    run_directory = shutil.copytree(finished_run.path, tmp_path_factory.mktemp("export") / "run")
    return edgenas.export(run_directory, quiet=True)


def read_test_paths(run):
    return json.loads((run.path / "dataset.json").read_text())["test"]["paths"]


def test_bundle_metadata_suffices_to_reproduce_test_accuracy(bundle, finished_run, color_dataset):
    report = json.loads((bundle.path / "report.json").read_text())
    labels = (bundle.path / "labels.txt").read_text().splitlines()
    assert labels == report["classes"] == ["blue", "green", "red"]
    assert [opset.version for opset in onnx.load(bundle.path / "model.onnx").opset_import] == [17]
    session = onnxruntime.InferenceSession(bundle.path / "model.onnx")
    assert session.get_inputs()[0].shape == report["input_shape"]
    height, width = report["input_shape"][2:]
    is_correct = []
    for path in read_test_paths(finished_run):
        image = Image.open(color_dataset / path).resize((width, height), Image.Resampling.BILINEAR)
        (logits,) = session.run(None, {"input": np.float32(image).transpose(2, 0, 1)[None] / 255})
        is_correct.append(labels[logits.argmax()] == path.split("/")[0])
        (prediction,) = edgenas.predict(bundle, color_dataset / path)
        assert prediction["score"] == pytest.approx(np.exp(logits).max() / np.exp(logits).sum())
    assert report["test_accuracy"] == np.mean(is_correct) > 0.9
    # At the interval's lower bound, the probability that all predictions are correct is 2.5%.
    assert report["test_accuracy_interval"] == pytest.approx([0.025 ** (1 / len(is_correct)), 1])


def test_report_agrees_with_the_run_and_with_measure(bundle, finished_run):
    report, winner = bundle.report, finished_run.winner
    assert (report["params"], report["macs"]) == (winner.params, winner.macs)
    assert sum(report["macs_by_stage"].values()) == report["macs"]
    assert (report["runtime"], report["precision"]) == ("onnxruntime", "fp32")
    latency_ms = report["latency_ms"]
    assert 0 < latency_ms["p50"] <= latency_ms["p95"] <= latency_ms["p99"]
    final_ids = [member["candidate"] for member in report["front"] if member["status"] == "final"]
    assert final_ids == [winner.id]
    assert f"{report['test_accuracy']:.2%}" in (bundle.path / "report.md").read_text()
    measurement = edgenas.measure(finished_run.path / "genotype.json", profile="cpu", classes=3)
    assert (measurement["params"], measurement["macs"]) == (winner.params, winner.macs)


def test_export_writes_nothing_if_outputs_differ_from_pytorch(run, monkeypatch):
    monkeypatch.setattr("edgenas.onnx_graph.graph_builder._MIN_WEIGHT_MAGNITUDE", 0.05)
    with pytest.raises(EdgenasError, match="disagrees with PyTorch"):
        edgenas.export(run, quiet=True)
    assert not (run.path / "bundle").exists()


def test_export_accepts_any_candidate_before_and_after_its_final_training(run, capsys):
    other = next(candidate for candidate in run.candidates if candidate.id != run.winner.id)
    assert edgenas.export(run, candidate=other.id, quiet=True).report["status"] == "estimated"
    assert "has had only the search's short training" in capsys.readouterr().err
    assert edgenas.train(run, candidate=other.id, epochs=4, quiet=True).winner == run.winner
    bundle = edgenas.export(run, candidate=other.id, quiet=True)
    assert (bundle.report["status"], bundle.report["macs"]) == ("final", other.macs)
    assert bundle.path.name == f"bundle-{other.id}"


def test_predict_raises_for_an_unreadable_file_after_the_others(bundle, color_dataset, tmp_path):
    (tmp_path / "a.png").write_text("not an image")
    shutil.copy(color_dataset / "red/0.png", tmp_path / "b.PNG")
    predictions = edgenas.predict(bundle, tmp_path)
    assert next(predictions)["label"] == "red"
    with pytest.raises(EdgenasError, match=r"a\.png"):
        next(predictions)


def test_predict_accepts_edited_labels_of_the_same_count(bundle, color_dataset, tmp_path):
    bundle_directory = shutil.copytree(bundle.path, tmp_path / "bundle")
    (bundle_directory / "labels.txt").write_bytes(b"\xef\xbb\xbfblue \r\ngreen\r\nred \r\n \r\n")
    assert next(edgenas.predict(bundle_directory, color_dataset / "red"))["label"] == "red"
    (bundle_directory / "labels.txt").write_text("blue\nred\n")
    with pytest.raises(EdgenasError, match="names 2 classes"):
        edgenas.predict(bundle_directory, color_dataset)


def test_export_handles_moved_data_and_markup_in_class_names(tmp_path, capsys):
    classes = {"[bold]a|b": (200, 0, 0), "<i>猫": (0, 0, 200)}
    data = write_class_images(tmp_path / "data", 30, (13, 21), classes)
    run = edgenas.search(data=data, out=tmp_path / "run", **QUICK_SEARCH | {"evaluations": 1})
    moved_data = data.rename(tmp_path / "moved")
    with pytest.raises(EdgenasError, match="--data"):
        edgenas.export(run, quiet=True)
    bundle = edgenas.export(run, data=moved_data, quiet=True)
    assert {result["label"] for result in edgenas.predict(bundle, moved_data)} == set(classes)
    assert r"\<i\>猫, \[bold\]a\|b" in (bundle.path / "report.md").read_text("utf-8")
    print_sections(build_bundle_sections(bundle.report, bundle.spec))
    assert "<i>猫, [bold]a|b" in capsys.readouterr().out


def test_export_excludes_and_names_unreadable_test_images(run, color_dataset, tmp_path, capsys):
    data = shutil.copytree(color_dataset, tmp_path / "data")
    damaged_path, deleted_path, *readable_paths = read_test_paths(run)
    (data / damaged_path).write_text("not an image")
    (data / deleted_path).unlink()
    report = edgenas.export(run, data=data, quiet=True).report
    assert (report["test_images"], report["test_images_unreadable"]) == (len(readable_paths), 2)
    assert report["test_accuracy"] == 1, "the predictions must stay aligned with their labels"
    assert damaged_path in capsys.readouterr().err


def test_export_warns_of_a_class_with_zero_recall(run, color_dataset, tmp_path, capsys):
    data = shutil.copytree(color_dataset, tmp_path / "data")
    shutil.copytree(data / "red", data / "green", dirs_exist_ok=True)
    report = edgenas.export(run, data=data, quiet=True).report
    assert report["test_recall_by_class"] == {"blue": 1, "green": 0, "red": 1}
    assert "'green'" in capsys.readouterr().err


def test_export_truncates_a_partial_last_event(run):
    previous_events = read_events(run)
    with (run.path / "events.jsonl").open("a") as log:
        log.write('{"event": "epo')
    edgenas.export(run, quiet=True)
    *events, last_event = read_events(run)
    assert events == previous_events and last_event["event"] == "export"


def test_export_rejects_a_locked_run(run):
    with (
        RunDirectory(run.path).lock(),
        pytest.raises(EdgenasError, match="Another edgenas command"),
    ):
        edgenas.export(run, quiet=True)


def test_open_run_defaults_to_the_latest_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for path in (None, None, tmp_path / "a/b"):
        with RunDirectory.create(path, {}) as latest:
            pass
    assert edgenas.open_run().path.resolve() == latest.path
    assert len(list((tmp_path / "runs").iterdir())) == 2
