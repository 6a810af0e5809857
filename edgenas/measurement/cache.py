"""A persistent cache of latencies, keyed by device, runtime, precision and graph."""

import contextlib
import hashlib
import json
import statistics
import time
from pathlib import Path
from typing import Any

import onnx

from edgenas.core.files import get_cache_directory
from edgenas.core.records import Architecture, Latency, MeasurementConditions
from edgenas.measurement.reference import build_reference_model

_MAX_CALIBRATION_AGE_S = 3600


def compute_graph_key(model: onnx.ModelProto) -> str:
    """Hash the operators, connections and shapes. Weight values do not affect latency."""
    graph = model.graph
    parts = [part.SerializeToString() for part in (*graph.input, *graph.node)]
    shapes = [(tensor.data_type, list(tensor.dims)) for tensor in graph.initializer]
    return hashlib.sha256(b"".join(parts) + json.dumps(shapes).encode()).hexdigest()[:32]


def get_cache_path(conditions: MeasurementConditions, suffix: str) -> Path:
    """Return the path of a cache file that is specific to `conditions` and the reference model."""
    identity = conditions.model_dump_json() + compute_graph_key(build_reference_model())
    digest = hashlib.sha256(identity.encode()).hexdigest()[:32]
    return get_cache_directory("latency") / f"{digest}.{suffix}"


class LatencyCache:
    """One append-only file per set of conditions, which commands can share without a lock."""

    def __init__(self, conditions: MeasurementConditions) -> None:
        self._path = get_cache_path(conditions, "jsonl")
        self._path.touch()
        self._entries: dict[str, Any] = {}
        self._calibrations_ms: list[float] = []
        for line in self._path.read_bytes().splitlines():
            with contextlib.suppress(ValueError):  # a line truncated by a crash is a cache miss
                self._load_entry(json.loads(line))

    def record_calibration(self, calibration_ms: float) -> float:
        """Store a timing of the reference model, and return the median of the last hour's.

        The median makes successive commands use nearly the same reference latency.
        """
        self._append_entry({"calibration_ms": calibration_ms, "at": time.time()})
        return statistics.median(self._calibrations_ms)

    def get(self, key: str, reference_ms: float | None) -> Latency | None:
        """Return the latency of the graph `key`, rescaled to `reference_ms`, or None."""
        if key not in self._entries:
            return None
        latency = Latency(**self._entries[key]["latency"])
        scale = reference_ms / self._entries[key]["reference_ms"] if reference_ms else 1
        scaled = {name: getattr(latency, name) * scale for name in ("p50", "p95", "p99")}
        return latency.model_copy(update=scaled | {"drift": latency.drift / scale})

    def put(
        self,
        key: str,
        reference_ms: float | None,
        latency: Latency,
        architecture: Architecture | None,
    ) -> None:
        """Store a `latency` that was normalized to `reference_ms`."""
        entry = {"graph": key, "reference_ms": reference_ms, "architecture": architecture}
        self._append_entry(entry | {"latency": latency.model_dump()})

    def list_architecture_latencies(
        self, reference_ms: float | None
    ) -> list[tuple[Architecture, float]]:
        """Return (architecture, median ms) for each entry with an architecture, oldest first."""
        return [
            (entry["architecture"], latency.p50)
            for key, entry in self._entries.items()
            if entry.get("architecture") and (latency := self.get(key, reference_ms))
        ]

    def _append_entry(self, entry: dict[str, Any]) -> None:
        with self._path.open("a") as file:
            file.write("\n" + json.dumps(entry))
        self._load_entry(entry)

    def _load_entry(self, entry: dict[str, Any]) -> None:
        if "graph" in entry:
            self._entries[entry["graph"]] = entry
        elif abs(time.time() - entry["at"]) < _MAX_CALIBRATION_AGE_S:
            self._calibrations_ms.append(entry["calibration_ms"])
