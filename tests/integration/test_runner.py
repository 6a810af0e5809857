"""The runner in a bundle that `edgenas.export` wrote."""

import configparser
import importlib.util
import json
import shlex
import shutil
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

import edgenas
from edgenas import Classifier, EdgenasError
from tests.support.bundles import run_script

pytestmark = pytest.mark.slow
requires_no_tensorrt = pytest.mark.skipif(
    importlib.util.find_spec("tensorrt") is not None, reason="TensorRT is installed"
)


@pytest.fixture(scope="module")
def run_directory(finished_run, tmp_path_factory):
    """A copy, because an export appends to the run's log."""
    return shutil.copytree(finished_run.path, tmp_path_factory.mktemp("runner") / "run")


@pytest.fixture(scope="module")
def exported_bundle(run_directory, tmp_path_factory):
    options = {"softmax": True, "max_batch": 4, "latency_budget": 50, "quiet": True}
    return edgenas.export(run_directory, out=tmp_path_factory.mktemp("bundle"), **options).path


@pytest.fixture
def bundle(exported_bundle, tmp_path):
    return shutil.copytree(exported_bundle, tmp_path / "bundle")


def test_run_script_needs_neither_torch_nor_edgenas(bundle, color_dataset):
    directory, file = color_dataset / "red", color_dataset / "blue/0.png"
    lines = run_script(bundle, directory, "--json", file).stdout.splitlines()
    expected = list(edgenas.predict(bundle, directory, file))
    assert expected and [json.loads(line) for line in lines] == expected
    assert run_script(bundle, "missing").stderr == "Error: missing does not exist.\n"


def test_classifier_agrees_on_files_frames_and_batches(
    bundle, run_directory, color_dataset, tmp_path
):
    classifier = Classifier(bundle)
    unbatched = Classifier(edgenas.export(run_directory, out=tmp_path / "unbatched", quiet=True))
    paths = [
        color_dataset / name / f"{index}.png" for name in ("red", "blue") for index in range(5)
    ]
    frames = [np.asarray(Image.open(path)) for path in paths]
    labels, scores = zip(*map(unbatched.classify, paths), strict=True)
    assert labels == ("red",) * 5 + ("blue",) * 5
    for results in (
        classifier.classify_batch(paths),
        classifier.classify_batch(np.stack(frames)),
        classifier.classify_batch((frame[..., ::-1] for frame in frames), bgr=True),
        [classifier.classify(frame) for frame in frames],
        [classifier.classify(Image.open(path).convert("RGBA")) for path in paths],
    ):
        assert tuple(result.label for result in results) == labels
        assert [result.score for result in results] == pytest.approx(scores, abs=1e-5)
    assert classifier.classify_batch([]) == []
    for single_image in (paths[0], str(paths[0]), frames[0]):
        with pytest.raises(EdgenasError, match="For one, use classify"):
            classifier.classify_batch(single_image)
    with pytest.raises(EdgenasError, match=r"missing\.png cannot be read"):
        classifier.classify("missing.png")
    with pytest.raises(EdgenasError, match="A frame must be a uint8 array"):
        classifier.classify(frames[0] / 255)


@requires_no_tensorrt
def test_export_without_tensorrt_writes_the_bundle_and_names_the_build_command(
    run_directory, tmp_path, request
):
    with pytest.raises(EdgenasError, match="TensorRT cannot be imported") as error:
        edgenas.export(run_directory, trt=True, out=tmp_path / "my bundle", quiet=True)
    assert json.loads((tmp_path / "my bundle/report.json").read_text())["runtime"] == "onnxruntime"
    arguments = shlex.split(str(error.value).rpartition("python3 ")[2])
    assert subprocess.run([sys.executable, *arguments], capture_output=True).returncode == 1
    request.getfixturevalue("tensorrt")
    assert "tensorrt" in subprocess.check_output([sys.executable, *arguments], text=True)
    assert Classifier(tmp_path / "my bundle").runtime == "tensorrt"


def test_runner_builds_an_engine_under_the_exported_budget(bundle, tensorrt, color_dataset):
    tensorrt.inject_faults("wrong")
    with pytest.raises(EdgenasError, match="disagrees with PyTorch"):
        Classifier(bundle, "tensorrt")
    assert Classifier(bundle, "tensorrt").classify(color_dataset / "red/0.png").label == "red"
    assert json.loads((bundle / "engine.json").read_text())["latency_budget_ms"] == 50


@requires_no_tensorrt
def test_bundle_with_an_engine_never_falls_back_to_the_cpu(bundle, run_directory, color_dataset):
    (bundle / "model.engine").write_bytes(b"from a board")
    with pytest.raises(EdgenasError, match=r"(holds|contains|has) an engine"):
        edgenas.export(run_directory, trt=True, out=bundle, quiet=True)
    assert (bundle / "model.engine").read_bytes() == b"from a board"
    with pytest.raises(EdgenasError, match="pass --runtime onnxruntime"):
        edgenas.predict(bundle, color_dataset)
    assert next(edgenas.predict(bundle, color_dataset, runtime="onnxruntime"))["label"] == "blue"


def test_deepstream_config_describes_the_bundle(bundle):
    parser = configparser.ConfigParser()
    parser.read(bundle / "nvinfer.txt")
    config = parser["property"]
    assert (config["network-type"], config["batch-size"], config["network-mode"]) == ("1", "4", "0")
    assert 255 * float(config["net-scale-factor"]) == 1 and (bundle / config["onnx-file"]).exists()
    assert (bundle / config["labelfile-path"]).read_text() == "blue;green;red\n"
