"""The engine builder, against a real TensorRT builder and each release's API names."""

import ast
import json
import re
from pathlib import Path

import numpy as np
import pytest

import edgenas
from edgenas.runner.errors import EngineError
from edgenas.runner.images import to_model_input
from edgenas.runner.onnxruntime_backend import open_session
from edgenas.runner.self_check import create_check_images
from edgenas.runner.tensorrt.bindings import Bindings, load_bindings
from edgenas.runner.tensorrt.builder import BuildOptions, build_engine
from edgenas.runner.tensorrt.engine import Engine
from tests.support.bundles import convert_test_network, parse_graph
from tests.support.hardware import DOUBLES_DIRECTORY
from tests.support.networks import BLOCKS

API_BY_VERSION = json.loads((DOUBLES_DIRECTORY / "tensorrt_names.json").read_text())
PACKAGE_DIRECTORY = Path(edgenas.__file__).parent
TENSORRT_SOURCES = {
    PACKAGE_DIRECTORY / f"runner/tensorrt/{name}.py" for name in ("bindings", "builder", "engine")
}
UNKNOWN_OPERATOR_MODEL = parse_graph(
    "g (float[1] x) => (float[1] y) { y = Wobble (x) }"
).SerializeToString()


@pytest.fixture(scope="module")
def rtx_bindings():
    """TensorRT for RTX builds without a GPU, and its API is that of TensorRT 11."""
    return Bindings(pytest.importorskip("tensorrt_rtx"))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*Timing cache operations are no-ops")
@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
@pytest.mark.parametrize(("block", "max_batch"), [*((block, 1) for block in BLOCKS), ("plain", 4)])
def test_real_builder_accepts_every_block(rtx_bindings, block, precision, max_batch, tmp_path):
    model = convert_test_network(block, precision, max_batch)
    assert ([opset.version for opset in model.opset_import], model.ir_version) == ([17], 8)
    options = BuildOptions(precision, max_batch, timing_cache=tmp_path / "timings")
    assert len(build_engine(rtx_bindings, model.SerializeToString(), options)) > 1000
    assert not rtx_bindings.errors


@pytest.mark.slow
def test_real_builder_errors_are_reported(rtx_bindings):
    with pytest.raises(EngineError, match=r"could not read the model.*Wobble"):
        build_engine(rtx_bindings, UNKNOWN_OPERATOR_MODEL, BuildOptions("fp32"))
    dynamic_model = convert_test_network(max_batch=4).SerializeToString()
    with pytest.raises(EngineError, match=r"could not build the engine.*profile"):
        build_engine(rtx_bindings, dynamic_model, BuildOptions("fp32"))


def list_source_attributes():
    nodes = (node for path in TENSORRT_SOURCES for node in ast.walk(ast.parse(path.read_text())))
    return {node.attr for node in nodes if isinstance(node, ast.Attribute)}


@pytest.mark.parametrize("version", API_BY_VERSION)
def test_runner_uses_only_names_in_each_releases_bindings(tensorrt, version, tmp_path):
    """The double rejects any other name, so this checks that every use in the source is reached."""
    tensorrt.configure(version=version)
    bindings, batch = load_bindings(), to_model_input(create_check_images((13, 21)))[:3]
    for precision in ("fp32", "fp16", "int8"):
        model = convert_test_network("residual", precision, 4).SerializeToString()
        options = BuildOptions(precision, 4, timing_cache=tmp_path / "timings")
        engine = Engine(build_engine(bindings, model, options), 4)
        (expected,) = open_session(model, 1).run(None, {"input": batch})
        np.testing.assert_allclose(engine.run(batch)[0], expected, atol=0.05)
    with pytest.raises(EngineError, match="Wobble"):
        build_engine(bindings, UNKNOWN_OPERATOR_MODEL, BuildOptions("fp32"))

    if version.startswith("8"):
        expected_flags = [[], ["FP16", "TF32"], ["INT8", "TF32"]]
    else:
        expected_flags = [[], ["TF32"], ["TF32"]]
    builds = tensorrt.list_builds()
    assert [build["flags"] for build in builds] == expected_flags
    assert [build["earlier_timings"] for build in builds] == [0, 1, 2]
    assert builds[0]["level"] == (None if version.startswith("8.5") else 5)
    api_names = {
        name
        for classes in API_BY_VERSION.values()
        for members in classes.values()
        for name in members
        if name.islower()
    }
    unreached = (list_source_attributes() & api_names) - bindings.trt.accessed_names
    asserted_above = {"builder_optimization_level", "set_flag"}
    on_other_objects = {"dtype", "logger", "update"}
    assert unreached <= asserted_above | on_other_objects


def test_package_uses_tensorrt_only_in_the_runner_and_never_names_a_double():
    sources = {path: path.read_text() for path in PACKAGE_DIRECTORY.rglob("*.py")}
    pattern = r"""^\s*(import|from) tensorrt|import_module\(["']tensorrt|\btrt\.[A-Z]\w+[.(,]"""
    users = {path for path, text in sources.items() if re.search(pattern, text, re.MULTILINE)}
    assert users == TENSORRT_SOURCES
    assert not any(re.search("_DOUBLE|doubles/|tensorrt_rtx", text) for text in sources.values())


def test_build_engine_replaces_a_corrupt_timing_cache(tensorrt, tmp_path):
    (tmp_path / "timings").write_bytes(b"corrupt")
    options = BuildOptions("fp32", timing_cache=tmp_path / "timings")
    build_engine(load_bindings(), convert_test_network().SerializeToString(), options)
    assert (tmp_path / "timings").read_bytes() == b"t"
