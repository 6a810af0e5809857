"""Writing a bundle directory."""

import pytest

from edgenas import EdgenasError
from edgenas.exporting.bundle import create_runner_files, require_replaceable, write_bundle
from tests.support.bundles import run_script, write_captioner_bundle, write_classifier_bundle


def list_files(directory):
    paths = (path for path in directory.rglob("*") if path.is_file())
    return {path.relative_to(directory).as_posix() for path in paths}


def test_write_bundle_removes_stale_files_and_keeps_unrelated_ones(tmp_path):
    write_captioner_bundle(tmp_path)
    files = {name: (tmp_path / name).read_bytes() for name in list_files(tmp_path)}
    files["edgenas_runner/cli.py"] = b"new"
    stale_names = [
        "encoder.engine",
        "decoder.engine",
        "engine.json",
        "optional.txt",
        "edgenas_runner/predicting.py",
        "edgenas_runner/__pycache__/predicting.pyc",
    ]
    unrelated_names = ["notes.txt", "application.py", "model.onnx_b1_gpu0_fp16.engine"]
    for name in (*stale_names, *unrelated_names, "edgenas_runner/cli.py"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(b"old")
    write_bundle(tmp_path, files, ["optional.txt", "absent.txt"])
    assert list_files(tmp_path) == {*files, *unrelated_names}
    assert (tmp_path / "edgenas_runner/cli.py").read_bytes() == b"new"


@pytest.mark.slow
def test_create_runner_files_includes_the_subpackages(tmp_path):
    directory = write_classifier_bundle(tmp_path / "bundle")
    write_bundle(directory, create_runner_files())
    assert (directory / "edgenas_runner/tensorrt/engine.py").is_file()
    process = run_script(directory, "--help")
    assert (process.returncode, process.stderr) == (0, "")


def test_require_replaceable_accepts_absent_empty_and_same_run_directories(tmp_path):
    require_replaceable(tmp_path / "absent", "run-a")
    require_replaceable(tmp_path, "run-a")
    require_replaceable(write_classifier_bundle(tmp_path, run="run-a"), "run-a")


@pytest.mark.parametrize("manifest", ['{"run": "run-b"}', "{}", "[]", "{", None])
def test_require_replaceable_rejects_any_other_directory(tmp_path, manifest):
    (tmp_path / ("notes.txt" if manifest is None else "bundle.json")).write_text(manifest or "")
    with pytest.raises(EdgenasError, match="not a bundle of this run"):
        require_replaceable(tmp_path, "run-a")


def test_require_replaceable_rejects_a_file(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(EdgenasError, match="Choose another --out"):
        require_replaceable(tmp_path / "file", "run-a")
