"""The interface of a latency backend. There is one backend per inference runtime."""

from typing import TYPE_CHECKING, NamedTuple, Protocol

import onnx

from edgenas.core.records import Architecture, Latency, MeasurementConditions
from edgenas.device.guard import MemoryGuard

if TYPE_CHECKING:
    from torch import nn


class BenchmarkModel(NamedTuple):
    """One graph to be timed."""

    model: onnx.ModelProto
    """At the backend's precision."""
    network: "nn.Module | None" = None
    """The module that `model` was converted from, if any. It takes the graph's inputs in order."""
    architecture: Architecture | None = None
    """Stored in the cache with the latency, for the latency models of later searches."""


class Backend(Protocol):
    """Times models in one runtime on this device."""

    conditions: MeasurementConditions

    def calibrate(self) -> float | None:
        """Time the reference model in ms, or return None if this backend corrects no drift."""

    def measure_latency(
        self,
        benchmark_model: BenchmarkModel,
        guard: MemoryGuard,
        reference_ms: float | None,
        *,
        careful: bool,
    ) -> Latency:
        """Return the model's latency. Raises InfeasibleModelError if the model causes a failure."""
