"""Export and search at FP16 and INT8."""

import json
import shutil

import numpy as np
import pytest

import edgenas
from edgenas import Classifier, EdgenasError
from edgenas.data.named import SAMPLE_FILE
from edgenas.exporting import exporter
from edgenas.measurement.meter import LatencyMeter
from edgenas.onnx_graph.precision import detect_precision
from edgenas.onnx_graph.quantization.calibration import MagnitudeHistogram
from tests.support.careful_timing import shorten_careful_timing
from tests.support.runs import QUICK_SEARCH

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def short_timing(monkeypatch):
    shorten_careful_timing(monkeypatch)


@pytest.fixture
def run_directory(finished_run, tmp_path):
    return shutil.copytree(finished_run.path, tmp_path / "run")


@pytest.fixture
def broken_calibration(monkeypatch):
    """Make every INT8 activation round to 0."""
    monkeypatch.setattr(MagnitudeHistogram, "select_range", lambda self: 1e6)


@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_reduced_precision_bundle_runs_in_onnx_runtime(run_directory, color_dataset, precision):
    bundle = edgenas.export(run_directory, precision=precision, quiet=True)
    accuracies = bundle.report["accuracy_by_precision"]
    assert list(accuracies) == ["fp32", precision] == ["fp32", bundle.report["precision"]]
    assert bundle.report["test_accuracy"] == accuracies[precision]["test"] > 0.9
    assert next(edgenas.predict(bundle, color_dataset / "red"))["label"] == "red"
    assert edgenas.measure(bundle, profile="cpu")["precision"] == precision
    with pytest.raises(EdgenasError, match="its own precision"):
        edgenas.measure(bundle, profile="cpu", precision="fp32")


def test_int8_agrees_with_fp32_on_fashion_mnist(tmp_path):
    stages = [
        {"width": 16, "block": "residual", "downsample": "stride"},
        {"width": 32, "block": "depthwise", "downsample": "stride"},
    ]
    genotype = {"input_size": [28, 28], "stem": {"width": 16, "stride": 2}, "stages": stages}
    (tmp_path / "genotype.json").write_text(json.dumps(genotype))
    options = {"data": "sample", "profile": "cpu", "epochs": 4, "quiet": True}
    run = edgenas.train(tmp_path / "genotype.json", out=tmp_path / "run", **options)
    with np.load(SAMPLE_FILE) as sample:
        frames = np.repeat(sample["test"].reshape(-1, 28, 28, 1), 3, axis=3)
        labels = sample["classes"][sample["test_labels"]]

    predictions, scores = {}, {}
    for precision in ("fp32", "int8"):
        bundle = edgenas.export(run, precision=precision, out=tmp_path / precision, quiet=True)
        results = Classifier(bundle).classify_batch(frames)
        predictions[precision] = np.array([result.label for result in results])
        scores[precision] = np.array([result.score for result in results])
    accuracies = {name: np.mean(predicted == labels) for name, predicted in predictions.items()}
    reported = bundle.report["accuracy_by_precision"]
    assert {name: reported[name]["test"] for name in reported} == pytest.approx(accuracies)
    # Between chance and saturation, many images are near a decision boundary.
    assert 0.6 < accuracies["fp32"] < 0.95
    assert np.mean(predictions["int8"] == predictions["fp32"]) > 0.95
    assert accuracies["int8"] == pytest.approx(accuracies["fp32"], abs=0.02)
    assert 0 < np.abs(scores["int8"] - scores["fp32"]).mean() < 0.03


def test_export_calibrates_int8_on_training_images_only(run_directory, monkeypatch):
    decoded_paths, original_decode = [], exporter.decode_all

    def record_decoded_paths(*arguments):
        decoded_paths.extend(arguments[1])
        return original_decode(*arguments)

    monkeypatch.setattr(exporter, "decode_all", record_decoded_paths)
    edgenas.export(run_directory, precision="int8", quiet=True)
    dataset = json.loads((run_directory / "dataset.json").read_text())
    assert decoded_paths == dataset["train"]["paths"]


def test_export_detects_a_drop_with_few_validation_images(run_directory, broken_calibration):
    dataset = json.loads((run_directory / "dataset.json").read_text())
    dataset["val"] = {name: values[::10] for name, values in dataset["val"].items()}
    (run_directory / "dataset.json").write_text(json.dumps(dataset))
    with pytest.raises(EdgenasError, match=r"int8 .* training accuracy"):
        edgenas.export(run_directory, precision="int8", quiet=True)


def test_export_rejects_a_significant_drop_unless_allowed(run_directory, broken_calibration):
    with pytest.raises(EdgenasError, match=r"int8 .* accuracy .* --allow-accuracy-drop"):
        edgenas.export(run_directory, precision="int8", quiet=True)
    assert not (run_directory / "bundle").exists()
    bundle = edgenas.export(run_directory, precision="int8", allow_accuracy_drop=True, quiet=True)
    report = bundle.report
    assert report["test_accuracy"] < 0.5 < report["accuracy_by_precision"]["fp32"]["test"]


def test_search_measures_the_precision_that_export_inherits(color_dataset, tmp_path, monkeypatch):
    measured_precisions, original_measure = set(), LatencyMeter.measure

    def record_precision(self, benchmark_model, guard, **options):
        measured_precisions.add(detect_precision(benchmark_model.model))
        return original_measure(self, benchmark_model, guard, careful=False)

    monkeypatch.setattr(LatencyMeter, "measure", record_precision)
    options = QUICK_SEARCH | {"precision": "int8", "evaluations": 1, "latency_budget": 0.2}
    run = edgenas.search(data=color_dataset, out=tmp_path / "run", **options)
    assert edgenas.export(run, quiet=True).report["precision"] == "int8"
    assert measured_precisions == {"int8"}
