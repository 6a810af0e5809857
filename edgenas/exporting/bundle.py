"""The files that every bundle has, and writing a bundle directory."""

import contextlib
import json
import shutil
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from edgenas import __version__, runner
from edgenas.core.errors import EdgenasError
from edgenas.core.files import encode_json
from edgenas.core.records import ImageSize, Precision
from edgenas.runner.atomic_write import write_atomically
from edgenas.runner.bundle import BUNDLE_FORMAT, MANIFEST_NAME
from edgenas.runner.tensorrt.stored_engine import list_engine_files
from edgenas.tasks.spec import TaskSpec

if TYPE_CHECKING:
    from edgenas.tasks.task import BundleAssets

SCRIPT_NAME = "run.py"
_RUNNER_PACKAGE = "edgenas_runner"
_SCRIPT = f'''\
"""Run this bundle on images: python3 run.py IMAGE|DIRECTORY... See --help."""

from pathlib import Path

from {_RUNNER_PACKAGE}.cli import main

if __name__ == "__main__":
    main(Path(__file__).parent)
'''


class BundleMetadata(NamedTuple):
    spec: TaskSpec
    input_size: ImageSize
    calls_per_image: Mapping[str, float]
    """By graph name."""
    run_id: str = ""
    precision: Precision = "fp32"
    threads: int = 1
    max_batch: int = 1
    latency_budget_ms: float | None = None


def create_predictor_files(metadata: BundleMetadata, assets: "BundleAssets") -> dict[str, bytes]:
    """Return the manifest and the task's files, which a predictor needs beside its graphs."""
    manifest = {
        "format": BUNDLE_FORMAT,
        "edgenas_version": __version__,
        "task": metadata.spec.name,
        "run": metadata.run_id,
        "precision": metadata.precision,
        "threads": metadata.threads,
        "max_batch": metadata.max_batch,
        "latency_budget_ms": metadata.latency_budget_ms,
        "calls_per_image": metadata.calls_per_image,
        "input": {
            "shape": [1, 3, *metadata.input_size],
            "layout": "NCHW",
            "dtype": "float32",
            "range": [0, 1],
            "colour_order": "RGB",
            "resize": metadata.spec.resize_mode,
            "interpolation": "bilinear",
            "antialias": True,
        },
        **assets.manifest,
    }
    return {MANIFEST_NAME: encode_json(manifest), **assets.files}


def create_runner_files() -> dict[str, bytes]:
    """Return run.py and a copy of the runner package."""
    package = Path(runner.__file__).parent
    sources = {
        f"{_RUNNER_PACKAGE}/{path.relative_to(package).as_posix()}": path.read_bytes()
        for path in sorted(package.rglob("*.py"))
    }
    return {SCRIPT_NAME: _SCRIPT.encode(), **sources}


def require_replaceable(directory: Path, run_id: str) -> None:
    """Raise unless `directory` is absent, empty, or a bundle that the run can write again."""
    if not directory.exists() or (directory.is_dir() and not any(directory.iterdir())):
        return
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        if json.loads((directory / MANIFEST_NAME).read_bytes())["run"] == run_id:
            return
    raise EdgenasError(f"{directory} exists and is not a bundle of this run. Choose another --out.")


def write_bundle(
    directory: Path, files: Mapping[str, bytes], optional_names: Collection[str] = ()
) -> None:
    """Write `files`, and remove the engines, runner modules and `optional_names` that are stale."""
    package = directory / _RUNNER_PACKAGE
    previous_paths = [
        *list_engine_files(directory),
        *package.rglob("*.py"),
        *(directory / name for name in optional_names),
    ]
    for path in previous_paths:
        if path.relative_to(directory).as_posix() not in files:
            path.unlink(missing_ok=True)
    for bytecode_directory in list(package.rglob("__pycache__")):
        shutil.rmtree(bytecode_directory, ignore_errors=True)
    for name, content in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        write_atomically(directory / name, content)
