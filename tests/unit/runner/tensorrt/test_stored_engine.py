import json

import pytest

from edgenas.runner.errors import EdgenasError
from edgenas.runner.predictors.captioner import Captioner
from edgenas.runner.predictors.classifier import Classifier
from edgenas.runner.tensorrt import stored_engine
from edgenas.runner.tensorrt.stored_engine import has_engine, list_engine_files
from tests.support.bundles import (
    create_solid_frame,
    write_captioner_bundle,
    write_classifier_bundle,
)


def set_engine_latency(monkeypatch, latency_ms):
    monkeypatch.setattr(stored_engine, "time_calls", lambda call, duration_s: [latency_ms])


@pytest.fixture
def bundle(tmp_path, monkeypatch):
    set_engine_latency(monkeypatch, 1.0)
    return write_classifier_bundle(tmp_path, latency_budget_ms=50)


def test_list_engine_files_ignores_other_programs_engines(bundle):
    for name in ("model.onnx_b1_gpu0_fp32.engine", "other.onnx", "other.engine"):
        (bundle / name).touch()
    assert not has_engine(bundle) and Classifier(bundle).runtime == "onnxruntime"
    (bundle / "model.engine").touch()
    assert list_engine_files(bundle) == [bundle / "model.engine"]
    assert list_engine_files(bundle / "missing") == []


def test_engine_is_reused_until_the_platform_or_a_file_changes(bundle, tensorrt, caplog):
    def open_and_get_rebuild_reason():
        build_count = len(tensorrt.list_builds())
        caplog.clear()
        assert Classifier(bundle, "tensorrt").classify(create_solid_frame("red")).label == "red"
        return caplog.messages[0] if len(tensorrt.list_builds()) > build_count else None

    assert "no engine yet" in open_and_get_rebuild_reason()
    assert open_and_get_rebuild_reason() is None
    tensorrt.configure(version="8.5.2.2")
    assert "built for TensorRT 10.3.0" in open_and_get_rebuild_reason()
    tensorrt.configure(multiprocessors=8)
    assert "this is TensorRT 8.5.2.2 on Orin with 8" in open_and_get_rebuild_reason()
    (bundle / "model.engine").write_bytes((bundle / "model.engine").read_bytes()[:-9])
    assert "has changed" in open_and_get_rebuild_reason()
    (bundle / "engine.json").write_text("[")
    assert open_and_get_rebuild_reason() is not None
    assert open_and_get_rebuild_reason() is None


def test_rebuilt_engine_must_match_the_outputs_and_the_budget(bundle, tensorrt, monkeypatch):
    tensorrt.inject_faults("wrong")
    with pytest.raises(EdgenasError, match="disagrees with PyTorch"):
        Classifier(bundle, "tensorrt")
    assert not (bundle / "model.engine").exists()
    set_engine_latency(monkeypatch, 60.0)
    with pytest.raises(EdgenasError, match=r"takes 60 ms .* over the budget of 50 ms"):
        Classifier(bundle, "tensorrt")
    assert Classifier(bundle).runtime == "onnxruntime"
    Classifier(bundle, "tensorrt", latency_budget_ms=70)
    (bundle / "model.engine").unlink()
    assert Classifier(bundle).runtime == "tensorrt", "the larger budget was stored"
    with pytest.raises(EdgenasError, match="over the budget of 55 ms"):
        Classifier(bundle, latency_budget_ms=55)
    assert len(tensorrt.list_builds()) == 4


def test_budget_applies_to_the_sum_of_latencies_times_calls(tmp_path, tensorrt, monkeypatch):
    write_captioner_bundle(tmp_path, calls_per_image={"decoder": 4.5})
    set_engine_latency(monkeypatch, 2.0)
    with pytest.raises(EdgenasError, match=r"takes 11 ms .* over the budget of 10 ms"):
        Captioner(tmp_path, "tensorrt", latency_budget_ms=10)
    captioner = Captioner(tmp_path, "tensorrt", latency_budget_ms=12)
    assert captioner.caption(create_solid_frame("red")).text == "red"
    record = json.loads((tmp_path / "engine.json").read_text())
    assert (record["latency_ms"], record["latency_budget_ms"]) == (11, 12)
    names = [path.name for path in list_engine_files(tmp_path)]
    assert names == ["encoder.engine", "decoder.engine", "engine.json"]
