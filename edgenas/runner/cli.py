"""Prediction on files and directories: `edgenas predict`, and a bundle's own `run.py`."""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import sys
from pathlib import Path
from typing import Any, Dict, Iterable, Iterator, Sequence

import numpy as np

from .bundle import RUNTIMES
from .bundle_source import read_manifest
from .errors import EdgenasError, TensorRTUnavailableError
from .images import IMAGE_SUFFIXES, find_images
from .predictors import load_predictor
from .predictors.base import Predictor
from .text import escape_unprintable, format_error

PredictionRecord = Dict[str, Any]
"""An image's `path`, followed by the fields of its task's prediction."""


def predict(
    bundle: str | os.PathLike[str],
    *images: str | os.PathLike[str],
    runtime: str | None = None,
    latency_budget: float | None = None,
) -> Iterator[PredictionRecord]:
    """Run `bundle` on image files and on the images under directories, in order.

    An unreadable file does not stop the rest: an EdgenasError after the last prediction names it.
    """
    read_manifest(bundle)  # before the images, so that swapped arguments are reported as such
    paths = list_image_paths(images)
    with suggest_cpu_fallback(runtime):
        predictor = load_predictor(bundle, runtime, latency_budget)
    return ({"path": path, **result.to_dict()} for path, result in predict_files(predictor, paths))


def predict_files(predictor: Predictor, paths: Sequence[str]) -> Iterator[tuple[str, Any]]:
    """Yield (path, prediction) for each readable file, then raise if any file was unreadable."""
    failures = []
    for start in range(0, len(paths), predictor.group_size):
        readable_paths, images, transforms = [], [], []
        for path in paths[start : start + predictor.group_size]:
            try:
                pixels, transform = predictor.preprocess(path)
            except EdgenasError as error:
                failures.append(f"{path} ({error.__cause__})")
                continue
            readable_paths.append(path)
            images.append(pixels)
            transforms.append(transform)
        if images:
            yield from zip(readable_paths, predictor.predict_batch(np.stack(images), transforms))
    if failures:
        raise EdgenasError(f"{len(failures):,} image(s) cannot be read: {', '.join(failures)}")


def list_image_paths(images: Iterable[str | os.PathLike[str]]) -> list[str]:
    """Return the file paths in `images`, with each directory replaced by the images under it."""
    return [path for argument in images for path in _expand_path(os.fspath(argument))]


def _expand_path(path: str) -> list[str]:
    if not Path(path).exists():
        raise EdgenasError(f"{path} does not exist.")
    image_paths = list(find_images(path)) if Path(path).is_dir() else [path]
    if not image_paths:
        raise EdgenasError(f"{path} contains no images ({' '.join(IMAGE_SUFFIXES)}).")
    return image_paths


@contextlib.contextmanager
def suggest_cpu_fallback(runtime: str | None) -> Iterator[None]:
    """Add the CPU option to a TensorRTUnavailableError, unless the user chose the `runtime`."""
    try:
        yield
    except TensorRTUnavailableError as error:
        hint = "" if runtime else " To run the bundle on the CPU, pass --runtime onnxruntime."
        raise TensorRTUnavailableError(f"{error}{hint}") from error


def print_predictions(predictions: Iterable[PredictionRecord], as_json: bool) -> None:
    """Print one line per prediction, as JSON or as tab-separated values."""
    for prediction in predictions:
        if as_json:
            print(json.dumps(prediction))
        else:
            print("\t".join(map(_format_field, prediction.values())))


def _format_field(value: Any) -> str:
    if isinstance(value, str):
        return escape_unprintable(value)
    return f"{value:.4f}" if isinstance(value, float) else json.dumps(value)


def main(bundle: Path) -> None:
    """Run the command line of `bundle`'s run.py."""
    parser = _create_parser()
    arguments = parser.parse_intermixed_args()
    if not (arguments.images or arguments.runtime):
        parser.error("name some images, or pass --build")
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        options = {"runtime": arguments.runtime, "latency_budget": arguments.latency_budget}
        print_predictions(predict(bundle, *arguments.images, **options), arguments.json)
    except (EdgenasError, OSError) as error:
        sys.exit(format_error(error))
    if not arguments.images:
        print(f"The bundle is ready to run in {arguments.runtime}.")


def _create_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description="Run this bundle on images.")
    parser.add_argument("images", nargs="*", metavar="IMAGE|DIRECTORY")
    runtime_options = parser.add_mutually_exclusive_group()
    runtime_options.add_argument(
        "--build",
        dest="runtime",
        action="store_const",
        const="tensorrt",
        help="build and check a TensorRT engine, unless there is one for this board",
    )
    runtime_options.add_argument(
        "--runtime", choices=RUNTIMES, help="default: TensorRT if the bundle has an engine"
    )
    parser.add_argument("--latency-budget", type=float, metavar="MS", help="default: the search's")
    parser.add_argument("--json", action="store_true", help="print JSON")
    return parser
