"""Write tests/fixtures/format1/format1.tar.xz with a checkout of the release, commit 1a22a3e.

    mkdir /tmp/release && git archive 1a22a3e | tar -x -C /tmp/release
    python tools/make_format1_fixtures.py /tmp/release

This script imports and patches that commit's internal modules, and works with no other commit.
Do not regenerate the archive to make a test pass: it represents runs that users already have.

The archive holds:

    data/       synthetic images, captions, and the `queries` that predictions were made for
    runs/       finished runs with their bundles, and interrupted runs (`*-stopped*`)
    expected/   for each run, the results that the release gave

Searches use simulated latencies, so that a resumed search is reproducible on any machine.
"""

import argparse
import contextlib
import importlib.util
import json
import lzma
import os
import shutil
import sys
import tarfile
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest import mock

import numpy as np
from PIL import Image

ROOT = Path("/tmp/edgenas-fixtures")
"""Runs store absolute paths, so the fixtures are generated at a neutral one."""
DATA, RUNS, EXPECTED = ROOT / "data", ROOT / "runs", ROOT / "expected"

COLORS = {"blue": (100, 110, 150), "green": (100, 150, 110), "red": (150, 105, 105)}
COMMON = {"profile": "cpu", "quiet": True}
EDGE = COMMON | {"data": DATA / "colors", "space": "edge", "latency_budget": 0.025}
EDGE |= {"evaluations": 8, "epochs": 9, "final_epochs": 8}
SUPERNET = COMMON | {"data": DATA / "colors", "cells": 3, "channels": 2, "batch_size": 16}
ECOPRONAS = SUPERNET | {"algorithm": "ecopronas", "cells": 5, "latency_budget": 0.4}
ECOPRONAS |= {"epochs": 20, "final_epochs": 8}
CAPTIONER = COMMON | {"data": DATA / "captions.txt", "images": DATA / "colors"}
CAPTIONER |= {"decoder_size": 16, "epochs": 40}
GENOTYPE = {
    "space": "edge",
    "input_size": [16, 16],
    "stem": {"width": 8, "stride": 2},
    "stages": [
        {"width": 8, "block": "residual"},
        {"width": 16, "block": "bottleneck", "downsample": "stride"},
        {"width": 8, "block": "fused"},
        {"width": 8, "block": "depthwise", "kernel": 5},
        {"width": 16, "downsample": "pool"},
    ],
}

EventPredicate = Callable[[dict[str, Any]], bool]

# Both are imported by `import_release`, after the checkout is first on sys.path.
edgenas: ModuleType
support: ModuleType


class SimulatedKill(BaseException):
    """Ends a command without a `stopped` event, as SIGKILL does."""


def import_release(checkout: Path) -> None:
    """Import edgenas from `checkout`, and this repository's helpers on top of it."""
    global edgenas, support
    if not (checkout / "edgenas/pipeline/workbench.py").exists():
        sys.exit(f"{checkout} is not a checkout of commit 1a22a3e.")
    sys.path[:0] = [str(checkout), str(checkout / "tests")]
    os.environ["PYTHONPATH"] = str(checkout)
    edgenas = importlib.import_module("edgenas")
    assert Path(edgenas.__file__).is_relative_to(checkout), edgenas.__file__
    path = Path(__file__).parents[1] / "tests/support/format1.py"
    spec = importlib.util.spec_from_file_location("format1", path)
    support = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(support)


def write_image(path: Path, color: tuple[int, ...], size: tuple[int, int], rng: Any) -> None:
    """Write 4x4 blocks of noise around `color`, with a tint that makes the classes overlap."""
    height, width = size
    blocks = rng.normal(rng.normal(color, 16), 35, (height // 4, width // 4, 3))
    pixels = blocks.clip(0, 255).astype(np.uint8).repeat(4, axis=0).repeat(4, axis=1)
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path, optimize=True)


def write_data() -> None:
    rng, caption_lines = np.random.default_rng(0), []
    for name, color in COLORS.items():
        for index in range(40):
            file_name = f"{name}-{index}.png"
            write_image(DATA / "colors" / name / file_name, color, (16, 16), rng)
            caption_lines += [
                f"{file_name}#0\tA square that is {name}.",
                f"{file_name}#1\tA square that is {name} all over",
            ]
        for index in range(24):
            write_image(DATA / "photos" / name / f"{name}-{index}.png", color, (36, 48), rng)
        for index, size in enumerate([(16, 16), (36, 48)]):
            write_image(DATA / "queries" / f"{name}-{index}.png", color, size, rng)
    (DATA / "captions.txt").write_text("\n".join(caption_lines) + "\n")
    (DATA / "genotype.json").write_text(json.dumps(GENOTYPE))


def match_event(kind: str, **fields: Any) -> EventPredicate:
    return lambda event: event.items() >= {"event": kind, **fields}.items()


@contextlib.contextmanager
def interrupt_after(
    trigger: EventPredicate, checkpoint_count: int, error: type[BaseException]
) -> Iterator[None]:
    """Checkpoint at every step after the `trigger` event; raise after `checkpoint_count`."""
    from edgenas.runs.log import EventLog

    trainer = importlib.import_module("edgenas.training.trainer")
    real_append, remaining_count = EventLog.append, checkpoint_count

    def append(log: EventLog, event: dict[str, Any]) -> dict[str, Any]:
        nonlocal remaining_count
        if not remaining_count and error is SimulatedKill:
            raise OSError("The process was killed.")
        stored = real_append(log, event)
        if trigger(event):
            trainer.CHECKPOINT_S = 0
        if event["event"] == "checkpoint" and trainer.CHECKPOINT_S == 0:
            remaining_count -= 1
            if not remaining_count:
                raise error
        return stored

    with (
        mock.patch.object(EventLog, "append", append),
        mock.patch.object(trainer, "CHECKPOINT_S", trainer.CHECKPOINT_S),
        contextlib.suppress(error),
    ):
        yield
    assert not remaining_count, f"The command ended {remaining_count} checkpoints too early."


@contextlib.contextmanager
def alter_training(training_index: int, alter: Callable[[Any], Any]) -> Iterator[None]:
    """Pass the result of the training with index `training_index` through `alter`."""
    from edgenas.pipeline.inline import InlineTrainer

    real_train, results = InlineTrainer.train, []

    def train(*args: Any) -> Any:
        results.append(real_train(*args))
        return alter(results[-1]) if len(results) - 1 == training_index else results[-1]

    with mock.patch.object(InlineTrainer, "train", train):
        yield


@contextlib.contextmanager
def tile_auxiliary_weights() -> Iterator[None]:
    """Save the 1.6 MB of a DARTS auxiliary head as a repeated pattern, which xz removes.

    The head is only a training aid, so no score or prediction depends on its stored values.
    """
    from edgenas.training import task

    real_dump = task.dump_tensors

    def dump_tensors(tensors: dict[str, Any]) -> bytes:
        tiled = {
            name: tensor.new_tensor(np.resize(tensor.flatten()[:251].numpy(), tensor.shape))
            for name, tensor in tensors.items()
            if "auxiliary" in name and tensor.numel() > 251
        }
        return real_dump(tensors | tiled)

    with mock.patch.object(task, "dump_tensors", dump_tensors):
        yield


def raise_divergence(training: Any) -> Any:
    from edgenas.errors import Infeasible

    raise Infeasible("The loss diverged.")


def set_worst_error(training: Any) -> Any:
    return training.model_copy(update={"score": training.score.model_copy(update={"error": 1.0})})


def make_edge_run() -> None:
    """A time-limited search with a divergence, a repair, and two later `train` commands."""
    with alter_training(4, raise_divergence):
        run = edgenas.search(out=RUNS / "edge", time="1h", **EDGE)
    other = next(candidate for candidate in run.candidates if candidate.id != run.winner.id)
    (run.path / "weights" / other.weights).write_bytes(b"")
    edgenas.search(resume=run, quiet=True)
    edgenas.train(run, candidate=other.id, epochs=12, time="1h", quiet=True)
    with alter_training(0, set_worst_error):
        edgenas.train(run, epochs=1, quiet=True)


def make_timm_run() -> None:
    """A search with a baseline and a teacher. The backbone's file is not kept."""
    from conftest import saved_backbone

    (ROOT / "backbone").mkdir()
    _, backbone = saved_backbone("test_efficientnet", ROOT / "backbone")
    options = {"evaluations": 2, "epochs": 0.5, "final_epochs": 6, "latency_budget": 0.6}
    space = f"timm:{backbone}"
    edgenas.search(data=DATA / "photos", space=space, out=RUNS / "timm", **COMMON, **options)
    shutil.rmtree(ROOT / "backbone")


def make_darts_run() -> None:
    """CA-NAS inside a supernet, whose protocol is shortened from 65 epochs to 2."""
    from edgenas.algorithms.progressive.protocols import PROTOCOLS

    options = {"evaluations": 3, "epochs": 2, "final_epochs": 8, "latency_budget": 0.15}
    protocol = PROTOCOLS["ecopronas"].model_copy(update={"epochs": 2})
    with mock.patch.dict(PROTOCOLS, ecopronas=protocol):
        edgenas.search(space="darts", out=RUNS / "darts", **SUPERNET, **options)


def make_jetson_run() -> None:
    """A search and an engine export on the release's test doubles for a board and TensorRT."""
    import pytest
    from hardware import TensorRTDouble
    from test_jetson_flow import replace_the_board

    options = {"profile": "jetson-agx", "latency_budget": 1.6, "quiet": True}
    options |= {"evaluations": 3, "epochs": 4, "final_epochs": 8, "data": DATA / "colors"}
    (ROOT / "board").mkdir()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("edgenas.pipeline.probing._SURVEY_BUILDS", 6)
        replace_the_board(ROOT / "board/root", patch)
        double = TensorRTDouble(ROOT / "board", patch)
        double.fail(None, None, None, "crash")
        run = edgenas.search(out=ROOT / "board/run", **options)
        edgenas.export(run, trt=True, quiet=True)
        double.forget()
    # Only the log is kept: the double's engine and weights add nothing to the other fixtures.
    shutil.copy(run.path / "events.jsonl", RUNS / "jetson.jsonl")
    shutil.rmtree(ROOT / "board")


def make_stopped_runs() -> None:
    with interrupt_after(match_event("candidate", id=5), 2, SimulatedKill):
        edgenas.search(out=RUNS / "edge-stopped-exploring", **EDGE)
    with interrupt_after(match_event("winner"), 9, KeyboardInterrupt):
        edgenas.search(out=RUNS / "edge-stopped-final", **EDGE)
    with interrupt_after(match_event("epoch", epoch=14), 1, KeyboardInterrupt):
        edgenas.search(out=RUNS / "supernet-stopped", **ECOPRONAS)
    with interrupt_after(match_event("epoch", epoch=30), 2, SimulatedKill):
        edgenas.train_captioner(
            RUNS / "genotype", out=RUNS / "captioner-stopped", fine_tune=True, **CAPTIONER
        )
    run_directory = RUNS / "genotype-stopped"
    edgenas.train(
        DATA / "genotype.json", data=DATA / "colors", out=run_directory, epochs=4, **COMMON
    )
    with interrupt_after(match_event("train"), 7, KeyboardInterrupt):
        edgenas.train(run_directory, epochs=10, quiet=True)


def predict_queries(bundle: Any) -> dict[str, Any]:
    return support.index_by_file_name(edgenas.predict(bundle, DATA / "queries"))


def describe_finished_run(run_directory: Path) -> dict[str, Any]:
    run = edgenas.open_run(run_directory)
    return support.summarize_run(run) | {
        "winner": run.winner.id,
        "feature_means": support.compute_feature_means(run_directory),
    }


def write_expected(name: str, results: dict[str, Any]) -> None:
    (EXPECTED / f"{name}.json").write_text(json.dumps(results, indent=1) + "\n")


def record_finished_run(name: str, **options_by_bundle: dict[str, Any]) -> None:
    """Export the run's bundles, and store what the release reads and predicts from them."""
    run_directory, bundles = RUNS / name, {}
    for bundle_name, options in ({"bundle": {}} | options_by_bundle).items():
        bundle = edgenas.export(
            run_directory, out=run_directory / bundle_name, quiet=True, **options
        )
        bundles[bundle_name] = {"options": options, "predictions": predict_queries(bundle)}
        if name != "captioner":
            measurement = edgenas.measure(bundle, profile="cpu")
            bundles[bundle_name] |= {key: measurement[key] for key in ("params", "macs")}
    results = describe_finished_run(run_directory) | {"bundles": bundles}
    if name == "captioner":
        results["evaluation"] = edgenas.evaluate_captioner(run_directory, quiet=True)
        results["captions"] = support.index_by_file_name(
            edgenas.caption(run_directory, DATA / "queries")
        )
    write_expected(name, results)


def record_stopped_run(name: str, resume: Callable[[Path], Any], scratch_directory: Path) -> None:
    """Resume a copy of the run, and store the events, weights and predictions that result."""
    copy = shutil.copytree(RUNS / name, scratch_directory / name)
    results, event_count = (
        support.summarize_run(edgenas.open_run(copy)),
        len(support.read_events(copy)),
    )
    with support.simulate_latency():
        run = resume(copy)
    resumed = describe_finished_run(copy) | {
        "events": support.get_deterministic_events(support.read_events(copy)[event_count:]),
        "weights_sha256": support.hash_weights(run),
        "predictions": predict_queries(edgenas.export(run, quiet=True)),
    }
    write_expected(name, results | {"resumed": resumed})


def make_fixtures(scratch_directory: Path) -> None:
    write_data()
    # By default a rung needs 2,000 images, which would leave these searches without promotions.
    with (
        support.simulate_latency(),
        mock.patch("edgenas.training.estimator._LEAST_FIRST_IMAGES", 10),
    ):
        make_edge_run()
        with tile_auxiliary_weights():
            make_darts_run()
            edgenas.search(out=RUNS / "supernet", **ECOPRONAS)
        edgenas.train(
            DATA / "genotype.json", data=DATA / "colors", out=RUNS / "genotype", epochs=12, **COMMON
        )
        edgenas.train_captioner(RUNS / "genotype", out=RUNS / "captioner", **CAPTIONER)
        make_stopped_runs()
    with support.simulate_latency():
        make_timm_run()
    softmax, int8 = {"softmax": True, "max_batch": 4}, {"precision": "int8"}
    record_finished_run("edge", **{"bundle-softmax": softmax, "bundle-int8": int8})
    record_finished_run("genotype", **{"bundle-fp16": {"precision": "fp16"}})
    for name in ("timm", "supernet", "darts", "captioner"):
        record_finished_run(name)
    for name in ("edge-stopped-exploring", "edge-stopped-final", "supernet-stopped"):
        record_stopped_run(
            name, lambda run: edgenas.search(resume=run, quiet=True), scratch_directory
        )
    for name, train in (("genotype", edgenas.train), ("captioner", edgenas.train_captioner)):
        record_stopped_run(
            f"{name}-stopped",
            lambda run, train=train: train(run, resume=True, quiet=True),
            scratch_directory,
        )
    make_jetson_run()
    write_expected("environment", support.get_numeric_environment())


def write_archive(archive_path: Path) -> None:
    """Archive ROOT without owner names and bytecode.

    Each report.html embeds several megabytes of plotly.js and nothing reads it, so it is omitted.
    """

    def filter_member(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
        if Path(member.name).name in ("__pycache__", "report.html"):
            return None
        member.uid, member.gid, member.uname, member.gname = 0, 0, "", ""
        return member

    archive_path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(archive_path, "w:xz", preset=9 | lzma.PRESET_EXTREME) as archive:
        for directory in (DATA, RUNS, EXPECTED):
            archive.add(directory, directory.name, filter=filter_member)
    print(f"Wrote {archive_path} ({archive_path.stat().st_size:,} bytes).")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("checkout", type=Path, help="a checkout of commit 1a22a3e")
    import_release(parser.parse_args().checkout.resolve())
    if ROOT.exists():
        sys.exit(f"{ROOT} already exists. Remove it first.")
    for directory in (DATA, RUNS, EXPECTED):
        directory.mkdir(parents=True)
    with tempfile.TemporaryDirectory() as scratch_directory, support.limit_to_one_thread():
        os.environ["EDGENAS_CACHE"] = str(Path(scratch_directory) / "cache")
        make_fixtures(Path(scratch_directory))
    write_archive(support.ARCHIVE_PATH)
    # Otherwise a test could pass by reading the images at their original path.
    shutil.rmtree(ROOT)


if __name__ == "__main__":
    main()
