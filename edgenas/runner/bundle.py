"""Loading a bundle's graphs in a runtime, for any task."""

from __future__ import annotations

from pathlib import Path
from typing import Callable, ContextManager, Mapping, Sequence

import numpy as np

from .bundle_source import (
    BUNDLE_FORMAT,
    MANIFEST_NAME,
    BundleSource,
    GraphRunner,
    InMemoryBundle,
    read_file,
    read_manifest,
    wrap_bundle_errors,
)
from .errors import EdgenasError
from .images import RESIZE_MODES, ResizeMode
from .onnxruntime_backend import open_session
from .registry import get_task_name
from .self_check import check_outputs
from .tensorrt.engine import Engine
from .tensorrt.stored_engine import has_engine, open_engines

__all__ = [
    "BUNDLE_FORMAT",
    "MANIFEST_NAME",
    "RUNTIMES",
    "BundleReader",
    "BundleSource",
    "GraphRunner",
    "InMemoryBundle",
    "create_onnx_runner",
]

RUNTIMES = ("onnxruntime", "tensorrt")


class BundleReader:
    """Validates a bundle and a predictor's options, and loads the bundle's graphs.

    With `runtime=None`, a directory runs in TensorRT if it has an engine, and otherwise in ONNX
    Runtime. An InMemoryBundle always runs its own graphs. `task` is the expected task, if any.
    """

    def __init__(
        self,
        bundle: BundleSource,
        task: str | None = None,
        runtime: str | None = None,
        latency_budget_ms: float | None = None,
    ) -> None:
        self._source = bundle
        self.manifest = read_manifest(bundle)
        self.runtime = _select_runtime(bundle, runtime)
        if latency_budget_ms is not None:
            _validate_latency_budget(latency_budget_ms, self.runtime)
        self._latency_budget_ms = latency_budget_ms
        self.graphs: Mapping[str, GraphRunner] = {}
        """Filled by `load_graphs`."""
        with self.wrap_errors():
            self.task = get_task_name(self.manifest)
            if task not in (None, self.task):
                raise ValueError(f"it is for {self.task}, not {task}")
            height, width = self.manifest["input"]["shape"][2:]
            self.input_size: tuple[int, int] = height, width
            self.resize_mode: ResizeMode = self.manifest["input"].get("resize", "stretch")
            if self.resize_mode not in RESIZE_MODES:
                raise ValueError(
                    f"input.resize must be {' or '.join(RESIZE_MODES)}, not {self.resize_mode!r}"
                )

    def wrap_errors(self) -> ContextManager[None]:
        """Return a context that reports a missing or malformed file as an EdgenasError."""
        return wrap_bundle_errors(self._source)

    def read_lines(self, name: str) -> list[str]:
        """Return the stripped, non-empty lines of the bundle's text file `name`."""
        lines = read_file(self._source, name).decode("utf-8-sig").splitlines()
        return [line.strip() for line in lines if line.strip()]

    def load_graphs(
        self, names: Sequence[str], compute_check_outputs: Callable[[np.ndarray], np.ndarray]
    ) -> None:
        """Fill `graphs`, building TensorRT engines if necessary.

        `compute_check_outputs` is the predictor's method, which verifies newly built engines.
        """
        if isinstance(self._source, InMemoryBundle):
            self.graphs = {name: self._source.graphs[name] for name in names}
            return
        models = {name: read_file(self._source, f"{name}.onnx") for name in names}
        if self.runtime == "onnxruntime":
            threads = self.manifest["threads"]
            self.graphs = {name: create_onnx_runner(models[name], threads) for name in names}
            return
        directory = Path(self._source).expanduser()

        def verify_engines(engines: dict[str, Engine]) -> None:
            self._use_engines(engines)
            check_outputs(compute_check_outputs, directory, self.input_size)

        self._use_engines(
            open_engines(directory, models, self.manifest, self._latency_budget_ms, verify_engines)
        )

    def _use_engines(self, engines: dict[str, Engine]) -> None:
        self.graphs = {name: engine.run_graph for name, engine in engines.items()}


def create_onnx_runner(model: bytes, threads: int) -> GraphRunner:
    """Load a serialized `model` in ONNX Runtime on the CPU. `threads=0` uses every core."""
    session = open_session(model, threads)
    output_names = [output.name for output in session.get_outputs()]
    return lambda inputs: dict(zip(output_names, session.run(output_names, inputs)))


def _select_runtime(bundle: BundleSource, runtime: str | None) -> str:
    if runtime not in (None, *RUNTIMES):
        raise EdgenasError(f"--runtime must be {' or '.join(RUNTIMES)}, not {runtime!r}.")
    if isinstance(bundle, InMemoryBundle):
        return "memory"
    return runtime or ("tensorrt" if has_engine(Path(bundle).expanduser()) else "onnxruntime")


def _validate_latency_budget(budget_ms: float, runtime: str) -> None:
    if not (isinstance(budget_ms, (int, float)) and budget_ms > 0):
        raise EdgenasError(f"The latency budget must be a number over 0 ms, not {budget_ms!r}.")
    if runtime != "tensorrt":
        raise EdgenasError(
            f"A latency budget applies only to a TensorRT engine, and the runtime is {runtime}. "
            "Omit the budget, or pass --runtime tensorrt."
        )
