import json

import pytest

import edgenas.runner
from edgenas.runner.bundle import BundleReader
from edgenas.runner.errors import EdgenasError
from edgenas.runner.predictors import load_predictor
from edgenas.runner.predictors.classifier import Classifier
from edgenas.runner.registry import PREDICTORS
from tests.support.bundles import (
    create_solid_frame,
    read_into_memory,
    write_captioner_bundle,
    write_classifier_bundle,
)


def update_manifest(directory, **fields):
    path = directory / "bundle.json"
    manifest = json.loads(path.read_text()) | fields
    path.write_text(json.dumps({key: value for key, value in manifest.items() if value != "omit"}))


@pytest.mark.parametrize("write_bundle", [write_classifier_bundle, write_captioner_bundle])
def test_in_memory_bundle_predicts_like_its_directory(tmp_path, write_bundle):
    def predict(bundle):
        predictor = load_predictor(bundle)
        pixels, transform = predictor.preprocess(create_solid_frame("green"))
        assert predictor.predict_batch(pixels[None][:0], []) == []
        return predictor.predict_batch(pixels[None], [transform])[0].to_dict()

    prediction = predict(write_bundle(tmp_path))
    assert prediction == predict(read_into_memory(tmp_path))
    assert "green" in prediction.values()


def test_predictor_uses_the_manifests_resize_mode(tmp_path):
    predictor = load_predictor(write_classifier_bundle(tmp_path, resize="letterbox"))
    assert predictor.preprocess(create_solid_frame("red", (4, 8)))[1].padding == (2, 0)


def test_load_predictor_defaults_to_classification(tmp_path):
    update_manifest(write_classifier_bundle(tmp_path), task="omit")
    assert isinstance(load_predictor(tmp_path), Classifier)


class RegisteredPredictor:
    def __init__(self, bundle, runtime, latency_budget_ms):
        self.reader = BundleReader(bundle, "registered", runtime, latency_budget_ms)


def test_load_predictor_resolves_a_registered_task(tmp_path, monkeypatch):
    update_manifest(write_classifier_bundle(tmp_path), task="registered")
    monkeypatch.setitem(PREDICTORS, "registered", f"{__name__}:RegisteredPredictor")
    assert load_predictor(tmp_path).reader.input_size == (8, 8)
    assert edgenas.runner.RegisteredPredictor is RegisteredPredictor
    assert edgenas.runner.Classifier is Classifier
    assert not hasattr(edgenas.runner, "Predictor")


@pytest.mark.parametrize(
    ("fields", "options", "message"),
    [
        ({"format": 2}, {}, "a newer edgenas wrote it in format 2"),
        ({"task": "other"}, {}, "task 'other' is unknown"),
        ({"input": {"shape": [1, 3, 8, 8], "resize": "crop"}}, {}, "input.resize must be"),
        ({"threads": "omit"}, {}, "Cannot open the bundle .*threads"),
        ({}, {"runtime": "gpu"}, "runtime must be onnxruntime or tensorrt, not 'gpu'"),
        ({}, {"latency_budget_ms": 0}, "over 0 ms, not 0"),
        ({}, {"latency_budget_ms": 5}, "applies only to a TensorRT engine"),
    ],
)
def test_load_predictor_rejects_invalid_manifests_and_options(tmp_path, fields, options, message):
    update_manifest(write_classifier_bundle(tmp_path), **fields)
    with pytest.raises(EdgenasError, match=message):
        load_predictor(tmp_path, **options)


def test_bundle_reader_rejects_other_directories_and_tasks(tmp_path):
    with pytest.raises(EdgenasError, match="is not a bundle"):
        BundleReader(tmp_path)
    with pytest.raises(EdgenasError, match="is for captioning, not classification"):
        Classifier(write_captioner_bundle(tmp_path))


def test_predict_reports_a_wrong_bundle_argument_before_the_images(tmp_path):
    (tmp_path / "bundle").mkdir()
    bundle = write_classifier_bundle(tmp_path / "bundle")
    with pytest.raises(EdgenasError, match="is not a bundle") as raised:
        edgenas.predict(tmp_path, bundle)
    assert str(raised.value).endswith(f"Pass {bundle}.")
