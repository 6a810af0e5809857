"""What every task must support: training, resuming, exporting, predicting and reporting.

A new task needs an entry in CASES. The last tests are for the localization task alone.
"""

import html
import json
import os
import re
import shutil
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from PIL import Image

import edgenas
from edgenas import EdgenasError
from edgenas.api.results import Run
from edgenas.data.pixels import Examples
from edgenas.device.guard import MemoryGuard
from edgenas.exporting.torch_predictor import create_torch_predictor
from edgenas.measurement import board_monitor
from edgenas.measurement import timing as cpu_timing
from edgenas.measurement.cost_model import WorkloadLatencyModel
from edgenas.report.render import print_sections
from edgenas.report.sections import build_bundle_sections, build_run_sections
from edgenas.runner import timing
from edgenas.runner.cli import list_image_paths, predict_files
from edgenas.runs.directory import RunDirectory
from edgenas.tasks import registry
from edgenas.tasks.task import Task
from edgenas.training import trainer
from edgenas.training.model import TaskModel
from edgenas.training.module import TrainingSetup
from edgenas.workflows.dataset_setup import load_dataset
from edgenas.workflows.requests import load_first_request
from edgenas.workflows.resources import create_host_guard
from edgenas.workflows.search.space_selection import create_space
from tests.support import localization
from tests.support.crashes import get_deterministic_events, simulate_crash
from tests.support.datasets import COLORS, EXIF_ORIENTATION_TAG, write_class_images
from tests.support.latency import simulate_device
from tests.support.localization.dataset import write_box_images
from tests.support.localization.spec import ANNOTATIONS_NAME, compute_ious
from tests.support.runs import read_events

pytestmark = pytest.mark.slow

TASK_NAMES = [*registry.TASKS, localization.TASK_NAME]
ARCHITECTURE = {
    "stem": {"width": 8, "stride": 2},
    "stages": [{"width": 16, "downsample": "stride"}] * 2,
}
SHORT_EPOCHS = 3
SEARCH_BUDGET_MS = 0.6
SHARED_REPORT_KEYS = {
    "task", "candidate", "network", "status", "epochs", "input_shape", "max_batch", "params",
    "macs", "macs_by_stage", "graphs", "test_images", "test_images_unreadable", "pytorch_check",
    "latency_ms", "latency_budget_ms", "meets_budget", "paced", "device", "runtime", "precision",
    "front", "search", "memory", "export_memory",
}  # fmt: skip


class TaskCase(NamedTuple):
    write_data: Callable[[Path], Path]
    """Writes the images into a directory, and returns the value of `data`."""
    train: Callable[..., Run]
    options: dict
    """The task's own options of `train`."""
    epochs: int
    max_error: float
    """Far below the error of the best prediction that ignores the image."""


def write_captions(directory):
    """Every 4-gram names the image's color, so a constant caption has a BLEU-4 of about 33."""
    paths = sorted(write_class_images(directory, per_class=30).glob("*/*.png"))
    lines = [
        f"{color}/{path.name}#0\t{color} square on {color} paper"
        for color in COLORS
        for path in paths
        if path.parent.name == color
    ]
    (directory / "captions.txt").write_text("\n".join(lines))
    return directory / "captions.txt"


def train_localizer(*arguments, **options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(registry, "DEFAULT_TASK", localization.TASK_NAME)
        return edgenas.train(*arguments, **options)


CASES = {
    "classification": TaskCase(write_class_images, edgenas.train, {"image_size": 16}, 8, 0.1),
    "captioning": TaskCase(
        write_captions,
        edgenas.train_captioner,
        {"image_size": 16, "fine_tune": True, "decoder_size": 32},
        40,
        0.1,
    ),
    # A constant box has a mean IoU of about 0.3. A height of 28 gives maps of 7 and 4 rows.
    "localization": TaskCase(write_box_images, train_localizer, {"image_size": (28, 32)}, 15, 0.35),
}


class TaskData(NamedTuple):
    """A task's case, with its files."""

    name: str
    case: TaskCase
    directory: Path
    data: Path

    @property
    def image_directory(self):
        return self.directory / "images"

    def train(self, output_directory, epochs):
        options = {"data": self.data, "profile": "cpu", "quiet": True} | self.case.options
        genotype_path = self.directory / "genotype.json"
        return self.case.train(genotype_path, out=output_directory, epochs=epochs, **options)

    def resume(self, run):
        return self.case.train(run, resume=True, quiet=True)


class LoadedModel(NamedTuple):
    task: Task
    model: TaskModel
    guard: MemoryGuard


def load_model(run):
    directory, task = RunDirectory(run.path), registry.create_task(load_spec(run))
    guard = create_host_guard(load_first_request(directory).profile, None)
    weights = directory.read_tensors(run.winner.weights)
    return LoadedModel(task, task.load_model(run.winner.architecture, guard, weights), guard)


def load_spec(run):
    return registry.load_spec(run.state.start)


def copy_run(run, directory):
    return edgenas.open_run(shutil.copytree(run, directory / "run"))


def read_weights(run):
    return (run.path / "weights" / run.winner.weights).read_bytes()


def approximate_floats(value):
    """Return the JSON `value` with a tolerance on each float."""
    if isinstance(value, dict):
        return {key: approximate_floats(item) for key, item in value.items()}
    if isinstance(value, list):
        return [approximate_floats(item) for item in value]
    return pytest.approx(value, rel=1e-3, abs=1e-2) if isinstance(value, float) else value


@pytest.fixture(scope="module", autouse=True)
def environment():
    with pytest.MonkeyPatch.context() as patch:
        localization.register_localization(patch)
        simulate_device(patch)
        patch.setattr(cpu_timing, "CAREFUL", replace(cpu_timing.CAREFUL, round_ms=1, tolerance=1))
        patch.setattr(timing, "FULL_TIMING_S", 0.02)
        patch.setattr(board_monitor, "_POWER_LAG_S", 0)
        yield


@pytest.fixture(scope="module", params=TASK_NAMES)
def task_data(request, tmp_path_factory):
    case, directory = CASES[request.param], tmp_path_factory.mktemp(f"task{request.param_index}-")
    (directory / "genotype.json").write_text(json.dumps(ARCHITECTURE))
    return TaskData(request.param, case, directory, case.write_data(directory / "images"))


@pytest.fixture(scope="module")
def trained_run(task_data):
    """Shared between tests: copy it before changing it."""
    return task_data.train(task_data.directory / "trained", task_data.case.epochs)


@pytest.fixture(scope="module")
def short_run(task_data):
    """Shared between tests: copy it before changing it."""
    return task_data.train(task_data.directory / "short", SHORT_EPOCHS)


@pytest.fixture(scope="module")
def bundle(trained_run, tmp_path_factory):
    """The FP32 bundle, inside a copy of the trained run."""
    return edgenas.export(copy_run(trained_run, tmp_path_factory.mktemp("exported")), quiet=True)


def test_cases_cover_every_registered_task():
    assert CASES.keys() == registry.TASKS.keys()


def test_training_learns(task_data, trained_run):
    spec, score = load_spec(trained_run), trained_run.winner.score
    assert spec.name == task_data.name and trained_run.winner.final
    assert 0 <= score.error < task_data.case.max_error
    metric = spec.primary_metric
    values = [event[metric.validation_key] for event in read_events(trained_run, "epoch")]
    assert pytest.approx(metric.convert_error(score.error)) in values


def test_score_has_a_positive_standard_error(trained_run, short_run):
    for run in trained_run, short_run:
        score = run.winner.score
        assert 0 < score.standard_error < 0.5
        assert np.isfinite([score.ranking_key, score.loss]).all()
        assert score.images == run.state.start.val_images


def test_resume_after_a_crash_gives_identical_weights(task_data, short_run, tmp_path, monkeypatch):
    monkeypatch.setattr(trainer, "CHECKPOINT_INTERVAL_S", 0)
    with simulate_crash(lambda event: event["event"] == "epoch" and event["epoch"] >= 2):
        task_data.train(tmp_path / "run", SHORT_EPOCHS)
    assert not read_events(tmp_path / "run", "trained")
    crash_step = read_events(tmp_path / "run", "checkpoint")[-1]["position"]["steps"]
    checkpoint_count = len(read_events(tmp_path / "run", "checkpoint"))

    run = task_data.resume(tmp_path / "run")
    assert read_events(run, "checkpoint")[checkpoint_count]["position"]["steps"] == crash_step + 1
    assert read_weights(run) == read_weights(short_run)
    assert get_deterministic_events(run) == get_deterministic_events(short_run)


def test_train_continues_from_the_winner(short_run, tmp_path):
    run = edgenas.train(copy_run(short_run, tmp_path), epochs=5, quiet=True)
    assert read_events(run, "trained")[-1]["parent"] == short_run.winner.weights
    assert run.winner.score.epochs > short_run.winner.score.epochs
    assert run.winner.score.loss < short_run.winner.score.loss


def test_resume_recovers_damaged_weights(task_data, short_run, tmp_path):
    run = copy_run(short_run, tmp_path)
    (run.path / "weights" / run.winner.weights).write_bytes(read_weights(run)[:999])
    with pytest.raises(EdgenasError, match=r"damaged.*--resume"):
        edgenas.export(run, quiet=True)
    assert read_weights(task_data.resume(run)) == read_weights(short_run)


def test_optimizers_cover_each_trainable_parameter_once(task_data, short_run):
    task, model, guard = load_model(short_run)
    source = str(task_data.image_directory)
    dataset = load_dataset(RunDirectory(short_run.path), task.spec, source, "--data")
    targets = dataset.get_targets(dataset.train)
    pixels = np.zeros((len(targets), *model.input_size, 3), np.uint8)
    examples = Examples(pixels, np.arange(len(targets)), targets)
    setup = TrainingSetup(short_run.winner.architecture, examples, examples, "cpu", guard)
    optimizers = task.create_training_module(model, setup).create_optimizers("off", 100)
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    optimized_ids = [id(parameter) for group in groups for parameter in group["params"]]
    assert sorted(optimized_ids) == sorted(map(id, model.parameters()))
    assert all(parameter.requires_grad for parameter in model.parameters())


@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
def test_export_supports_exactly_the_precisions_of_the_spec(trained_run, tmp_path, precision):
    run, spec = copy_run(trained_run, tmp_path), load_spec(trained_run)
    if precision not in spec.precisions:
        with pytest.raises(EdgenasError, match=f"cannot be exported in {precision}"):
            edgenas.export(run, precision=precision, quiet=True)
        return
    bundle = edgenas.export(run, precision=precision, quiet=True)
    report = json.loads((bundle.path / "report.json").read_text())
    assert report.keys() > SHARED_REPORT_KEYS
    assert (report["task"], report["precision"]) == (spec.name, precision)
    assert report["params"] == run.winner.params
    assert report["graphs"].keys() == {path.stem for path in bundle.path.glob("*.onnx")}
    assert report["test_images"] == report["pytorch_check"]["images"] > 0
    assert (report["latency_budget_ms"], report["meets_budget"]) == (None, None)


@pytest.mark.parametrize(("budget_ms", "meets_budget"), [(1000, True), (0.001, False)])
def test_export_checks_the_latency_budget(trained_run, tmp_path, capsys, budget_ms, meets_budget):
    run = copy_run(trained_run, tmp_path)
    report = edgenas.export(run, latency_budget=budget_ms, quiet=True).report
    assert (report["latency_budget_ms"], report["meets_budget"]) == (budget_ms, meets_budget)
    assert ("over the budget" in " ".join(capsys.readouterr().err.split())) != meets_budget


def test_export_refuses_engines_over_the_budget(trained_run, tensorrt, tmp_path):
    run = copy_run(trained_run, tmp_path)
    with pytest.raises(EdgenasError, match=r"over the budget of 0\.001 ms"):
        edgenas.export(run, trt=True, latency_budget=0.001, quiet=True)
    assert tensorrt.list_builds() and not (run.path / "bundle").exists()


def test_export_builds_engines_within_the_budget(
    task_data, trained_run, bundle, tensorrt, tmp_path, monkeypatch
):
    # The engines run in a child process, which has its own registry.
    (tmp_path / "sitecustomize.py").write_text(
        "from edgenas.runner.registry import PREDICTORS\n"
        f"PREDICTORS[{localization.TASK_NAME!r}] = {localization.PREDICTOR_PATH!r}\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    run = copy_run(trained_run, tmp_path)
    engines = edgenas.export(run, trt=True, latency_budget=1000, quiet=True)
    assert (engines.report["runtime"], engines.report["meets_budget"]) == ("tensorrt", True)
    assert {path.stem for path in engines.path.glob("*.engine")} == engines.report["graphs"].keys()
    paths = list_image_paths([task_data.image_directory])[::20]
    expected = list(edgenas.predict(bundle, *paths))
    assert list(edgenas.predict(engines, *paths)) == approximate_floats(expected)


def test_predict_matches_pytorch_and_is_json(task_data, trained_run, bundle):
    task, model, guard = load_model(trained_run)
    pytorch = create_torch_predictor(task, model, trained_run.state.start.classes, "cpu", guard)
    paths = list_image_paths([task_data.image_directory])[::5]
    expected = [{"path": path} | result.to_dict() for path, result in predict_files(pytorch, paths)]
    predictions = list(edgenas.predict(bundle, *paths))
    assert predictions == approximate_floats(expected)
    assert json.loads(json.dumps(predictions, allow_nan=False)) == predictions


def test_export_again_removes_stale_files(bundle, tmp_path):
    run = copy_run(bundle.path.parent, tmp_path)
    directory = run.path / "bundle"

    def list_files():
        return {path.relative_to(directory) for path in directory.rglob("*") if path.is_file()}

    expected = list_files()
    stale_names = [
        *(f"{name}.engine" for name in bundle.report["graphs"]),
        *bundle.spec.optional_bundle_files,
        # Earlier versions of the runner had no subpackages.
        *(f"edgenas_runner/{name}.py" for name in ("predicting", "classifier", "engine")),
        "edgenas_runner/__pycache__/predicting.cpython-38.pyc",
    ]
    for name in [*stale_names, "notes.txt"]:
        (directory / name).parent.mkdir(exist_ok=True)
        (directory / name).write_text("stale")
    edgenas.export(run, quiet=True)
    assert list_files() == expected | {Path("notes.txt")}


@pytest.mark.parametrize("view", ["html", "exported html", "markdown", "terminal"])
def test_report_names_only_the_metric_of_its_task(task_data, trained_run, bundle, capsys, view):
    if view == "terminal":
        print_sections(build_run_sections(trained_run.state))
        print_sections(build_bundle_sections(bundle.report, bundle.spec))
        text = capsys.readouterr().out
    elif view == "markdown":
        text = (bundle.path / "report.md").read_text("utf-8")
    else:
        run = trained_run if view == "html" else edgenas.open_run(bundle.path.parent)
        # The charts' labels are in JSON scripts, which stay. Plotly's source does not.
        page = run.report_path.read_text("utf-8")
        text = html.unescape(re.sub(r"<script>.*?</script>", "", page, flags=re.DOTALL))
    text = " ".join(text.lower().split())
    labels = {name: registry.get_spec_type(name).primary_metric.label for name in TASK_NAMES}
    assert [label for label in labels.values() if label.lower() in text] == [labels[task_data.name]]


@pytest.fixture(scope="module")
def box_images(tmp_path_factory):
    return write_box_images(tmp_path_factory.mktemp("boxes"))


@pytest.fixture(scope="module")
def localization_search(box_images, tmp_path_factory):
    options = {"profile": "cpu", "space": "edge", "latency_budget": SEARCH_BUDGET_MS, "quiet": True}
    options |= {"evaluations": 6, "epochs": 2, "final_epochs": 15}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(registry, "DEFAULT_TASK", localization.TASK_NAME)
        return edgenas.search(data=box_images, out=tmp_path_factory.mktemp("search"), **options)


def test_search_varies_the_head_genes(localization_search):
    run = localization_search
    head_genotypes = {tuple(event["genotype"][-2:]) for event in read_events(run, "probe")}
    assert len(head_genotypes) >= 4
    assert len({json.dumps(candidate.architecture["head"]) for candidate in run.candidates}) > 1
    assert run.winner.latency.p50 <= SEARCH_BUDGET_MS
    head, config = load_model(run).model.head, run.winner.architecture["head"]
    assert (head.heatmap.in_channels, len(head.mixing)) == (config["width"], config["depth"])
    assert json.loads((run.path / "genotype.json").read_text())["head"] == config


def test_search_predicts_the_latency_of_the_head(localization_search):
    run, probes = localization_search, read_events(localization_search, "probe")
    errors = [p["predicted_ms"] / p["latency"]["p50"] - 1 for p in probes if p["predicted_ms"]]
    assert np.median(np.abs(errors)) < 0.15

    # The simulated device takes 1 ms for a million multiply-adds.
    width_multiple = run.winner.architecture["width_multiple"]
    space = create_space("edge", load_spec(run), run.state.start.input_sizes, width_multiple)
    latency_model = WorkloadLatencyModel(space)
    latencies_ms = np.array([probe["latency"]["p50"] for probe in probes])
    latency_model.fit([tuple(probe["genotype"]) for probe in probes], latencies_ms)
    probe = max(probes, key=lambda probe: probe["stages"][-1]["macs"])
    head_workload = space.get_workload(tuple(probe["genotype"]))[
        len(space.backbone_space.work_families) :
    ]
    head_ms = latency_model.latency_coefficients_ms[-len(head_workload) :] @ head_workload
    assert head_ms == pytest.approx(probe["stages"][-1]["macs"] / 1e6, rel=0.3)


@pytest.mark.parametrize("max_batch", [1, 4])
def test_boxes_are_in_the_pixels_of_the_upright_original(
    localization_search, box_images, tmp_path, max_batch
):
    run = copy_run(localization_search, tmp_path)
    bundle = edgenas.export(run, max_batch=max_batch, quiet=True)
    true_boxes = json.loads((box_images / ANNOTATIONS_NAME).read_text())
    predictions = edgenas.predict(bundle, *(box_images / name for name in true_boxes))
    boxes = np.array([prediction["box"] for prediction in predictions])
    ious = dict(zip(true_boxes, compute_ious(boxes, np.array([*true_boxes.values()])), strict=True))

    test_names = json.loads((run.path / "dataset.json").read_text())["test"]["paths"]
    test_iou = np.mean([ious[name] for name in test_names])
    assert test_iou == pytest.approx(bundle.report["test_iou"]["fp32"]) and test_iou > 0.65
    ious_by_format = {}
    for name, iou in ious.items():
        with Image.open(box_images / name) as image:
            orientation, is_large = image.getexif().get(EXIF_ORIENTATION_TAG), image.width > 500
            image_format = (
                "large" if is_large else (orientation, np.sign(image.width - image.height))
            )
        ious_by_format.setdefault(image_format, []).append(iou)
    assert len(ious_by_format) == 13  # 4 orientations of 3 aspect ratios, and the large JPEGs
    assert min(map(np.mean, ious_by_format.values())) > 0.55


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"head": {"widht": 8}}, "head options of the task localization are: strides, width"),
        ({"stages": [{"width": 16, "downsample": "stride"}]}, "no stage with output stride 8"),
        ({"stem": {"width": 8, "stride": 2, "kernel": 7, "padded": False}}, "requires 8x8"),
    ],
)
def test_genotype_file_that_does_not_suit_the_task_leaves_no_run(
    box_images, tmp_path, changes, message
):
    (genotype_path := tmp_path / "genotype.json").write_text(json.dumps(ARCHITECTURE | changes))
    with pytest.raises(EdgenasError, match=message):
        train_localizer(genotype_path, data=box_images, profile="cpu", out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_supernet_search_refuses_a_head_with_several_strides(box_images, tmp_path, monkeypatch):
    monkeypatch.setattr(registry, "DEFAULT_TASK", localization.TASK_NAME)
    with pytest.raises(EdgenasError, match="localization does not support a supernet search"):
        edgenas.search(data=box_images, profile="cpu", algorithm="darts", out=tmp_path / "run")


def test_measure_refuses_a_genotype_file_with_another_tasks_head(localization_search):
    with pytest.raises(EdgenasError, match="head options of the task classification are: none"):
        edgenas.measure(localization_search.path / "genotype.json", profile="cpu")
