"""A bundle's engines: loaded if they match this board, and otherwise rebuilt and verified."""

from __future__ import annotations

import contextlib
import hashlib
import json
import logging
from pathlib import Path
from typing import Any, Callable, Mapping

import numpy as np

from ..atomic_write import write_atomically
from ..bundle_source import read_manifest
from ..errors import EdgenasError, EngineError
from ..registry import list_graph_names
from ..timing import FULL_TIMING_S, time_calls
from .bindings import describe_platform, load_bindings
from .builder import BuildOptions, build_engine
from .engine import Engine

ENGINE_RECORD_NAME = "engine.json"
_logger = logging.getLogger(__name__)


def list_engine_files(directory: Path) -> list[Path]:
    """Return the existing engines of the bundle's own graphs, and their engine.json.

    Other .engine files in `directory`, such as DeepStream's, are not the bundle's.
    """
    try:
        graph_names = list_graph_names(read_manifest(directory))
    except EdgenasError:  # not a bundle, or not one that this version can read
        graph_names = []
    names = [*(f"{name}.engine" for name in graph_names), ENGINE_RECORD_NAME]
    return [directory / name for name in names if (directory / name).exists()]


def has_engine(directory: Path) -> bool:
    return bool(list_engine_files(directory))


def create_engine_files(
    models: Mapping[str, bytes],
    plans: Mapping[str, bytes],
    platform: dict[str, str],
    latency_ms: float,
    budget_ms: float | None,
) -> dict[str, bytes]:
    """Return the .engine files and engine.json, by file name.

    `models` (ONNX) and `plans` (serialized engines) are keyed by graph name. `latency_ms` is the
    sum of each engine's median times its calls per image.
    """
    record: dict[str, Any] = {**platform, **_compute_checksums(models, plans)}
    record.update(latency_ms=latency_ms, latency_budget_ms=budget_ms)
    files = {f"{name}.engine": plan for name, plan in plans.items()}
    return {**files, ENGINE_RECORD_NAME: (json.dumps(record, indent=2) + "\n").encode()}


def open_engines(
    directory: Path,
    models: Mapping[str, bytes],
    manifest: dict[str, Any],
    budget_ms: float | None,
    verify_engines: Callable[[dict[str, Engine]], None],
) -> dict[str, Engine]:
    """Return an engine for each of `models`, by graph name, building them if necessary.

    New engines are saved only if they pass `verify_engines` and meet the budget, which is stored
    with them. `budget_ms=None` uses the stored budget, or else the manifest's.
    """
    platform, max_batch = describe_platform(), manifest["max_batch"]
    plans, record = {}, {}
    with contextlib.suppress(OSError, ValueError, TypeError):
        record = dict(json.loads((directory / ENGINE_RECORD_NAME).read_bytes()))
        plans = {name: (directory / f"{name}.engine").read_bytes() for name in models}
    budget_ms = budget_ms or record.get("latency_budget_ms") or manifest["latency_budget_ms"]
    reason = _find_rebuild_reason(record, platform, _compute_checksums(models, plans))
    if not reason:
        _require_within_budget(record["latency_ms"], budget_ms, platform)
        try:
            return {name: Engine(plan, max_batch) for name, plan in plans.items()}
        except EngineError as error:
            reason = str(error)

    _logger.warning("%s Building an engine, which takes a minute or more.", reason)
    options = BuildOptions(manifest["precision"], max_batch)
    plans = {name: build_engine(load_bindings(), model, options) for name, model in models.items()}
    engines = {name: Engine(plan, max_batch) for name, plan in plans.items()}
    verify_engines(engines)
    calls_per_image = manifest.get("calls_per_image", {})
    latency_ms = sum(
        _measure_median_ms(engine) * calls_per_image.get(name, 1)
        for name, engine in engines.items()
    )
    _require_within_budget(latency_ms, budget_ms, platform)
    _logger.warning("The engine's outputs match PyTorch's, and an image takes %.3g ms.", latency_ms)
    _save_files(directory, create_engine_files(models, plans, platform, latency_ms, budget_ms))
    return engines


def _measure_median_ms(engine: Engine) -> float:
    inputs = engine.create_random_inputs()
    return float(np.median(time_calls(lambda: engine.run(*inputs), FULL_TIMING_S)))


def _require_within_budget(
    latency_ms: float, budget_ms: float | None, platform: dict[str, str]
) -> None:
    if budget_ms and latency_ms > budget_ms:
        raise EdgenasError(
            f"The engine takes {latency_ms:.3g} ms on this {platform['gpu']}, over the budget of "
            f"{budget_ms:g} ms. Choose a faster power mode, or pass a larger --latency-budget."
        )


def _find_rebuild_reason(
    record: dict[str, Any], platform: dict[str, str], checksums: dict[str, str]
) -> str | None:
    """Return why the engines that `record` describes cannot be used, or None if they can."""
    if "latency_ms" not in record:
        return "The bundle has no engine yet."
    if any(record.get(key) != value for key, value in platform.items()):
        stored, current = _format_platform(record), _format_platform(platform)
        return f"The engine was built for {stored}, and this is {current}."
    if any(record.get(key) != value for key, value in checksums.items()):
        return "An ONNX or engine file has changed, or an engine file is missing."
    return None


def _format_platform(platform: Mapping[str, Any]) -> str:
    return f"TensorRT {platform.get('tensorrt')} on {platform.get('gpu')}"


def _compute_checksums(models: Mapping[str, bytes], plans: Mapping[str, bytes]) -> dict[str, str]:
    return {"model_sha256": _hash_files(models), "engine_sha256": _hash_files(plans)}


def _hash_files(files: Mapping[str, bytes]) -> str:
    return hashlib.sha256(b"".join(files[name] for name in sorted(files))).hexdigest()


def _save_files(directory: Path, files: dict[str, bytes]) -> None:
    try:
        for name, content in files.items():
            write_atomically(directory / name, content)
    except OSError as error:
        _logger.warning("The engine cannot be saved (%s), so every start will rebuild it.", error)
