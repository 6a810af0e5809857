"""The TensorRT backend. Each engine is built and run in its own child process."""

import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np
import onnx

from edgenas.core.errors import EngineBuildError
from edgenas.core.records import Latency, MeasurementConditions, Precision
from edgenas.device.detection import Machine
from edgenas.device.guard import GuardSettings, MemoryGuard
from edgenas.device.sensors import HostSensor
from edgenas.measurement.backend import BenchmarkModel
from edgenas.measurement.backends.engine_host import EngineHost, PredictorInfo
from edgenas.measurement.backends.subprocess_proxy import SubprocessProxy
from edgenas.measurement.board_monitor import BoardMonitor, TelemetrySampler
from edgenas.measurement.cache import get_cache_path
from edgenas.measurement.gpu_timing import time_on_gpu
from edgenas.measurement.timing import summarize_timings
from edgenas.onnx_graph.analysis import estimate_runtime_bytes
from edgenas.runner import timing
from edgenas.runner.bundle_source import read_manifest
from edgenas.runner.errors import EngineError
from edgenas.runner.images import ImageTransform
from edgenas.runner.predictors import get_predictor_class, get_task_name
from edgenas.runner.predictors.base import Prediction, Predictor
from edgenas.runner.tensorrt.builder import MAX_OPTIMIZATION_LEVEL, BuildOptions

FRAMES_PER_S, FRAME_SIZE = 30, (720, 1280)
"""The simulated camera of `EnginePredictor.time_paced`."""
# The lowest level at which TensorRT still times its most likely kernels against each other.
_PROBE_OPTIMIZATION_LEVEL = 2
# The minimum memory of a process with TensorRT's builder and a CUDA context.
_BUILDER_BYTES = 512 * 2**20
_MAX_WORKSPACE_BYTES = 2**30


class TensorRTBackend:
    """Builds and times engines. The constructor raises TensorRTUnavailableError."""

    def __init__(self, machine: Machine, precision: Precision, monitor: BoardMonitor) -> None:
        self._monitor, self._on_jetson = monitor, machine.is_jetson
        with self._start_host(MemoryGuard(HostSensor(), GuardSettings(0.99))) as host:
            self.platform = host.call(EngineHost.describe_platform)
        gpu = self.platform["gpu"]
        self.conditions = MeasurementConditions(
            device=f"{machine.board} ({gpu})" if machine.board else gpu,
            runtime="tensorrt",
            runtime_version=self.platform["tensorrt"],
            precision=precision,
            power_mode=monitor.power_mode,
        )

    def calibrate(self) -> None:
        return None

    def measure_latency(
        self,
        benchmark_model: BenchmarkModel,
        guard: MemoryGuard,
        reference_ms: float | None,
        *,
        careful: bool,
    ) -> Latency:
        with self.build_engine(benchmark_model.model, guard, careful=careful) as engine:
            return engine.measure_latency()

    @contextmanager
    def build_engine(
        self, model: onnx.ModelProto, guard: MemoryGuard, *, careful: bool, max_batch: int = 1
    ) -> Iterator["BuiltEngine"]:
        """Build `model` in a child process, which is killed when the context exits.

        `careful` selects the highest optimization level and the full timing duration.
        """
        start_time = time.monotonic()
        guard.release_caches()
        required_bytes = _BUILDER_BYTES + estimate_runtime_bytes(model)
        guard.require_memory(required_bytes, "Building a TensorRT engine")
        level = MAX_OPTIMIZATION_LEVEL if careful else _PROBE_OPTIMIZATION_LEVEL
        options = BuildOptions(
            precision=self.conditions.precision,
            max_batch=max_batch,
            optimization_level=level,
            workspace_bytes=_select_workspace_bytes(guard.read().available_bytes - required_bytes),
            # One cache per level: a quick build's entries would shorten a full build's search.
            timing_cache=get_cache_path(self.conditions, f"level{level}.timings"),
        )
        with self._start_host(guard) as host:
            try:
                plan = host.call(EngineHost.build_engine, model.SerializeToString(), options)
                yield BuiltEngine(host, self._monitor, plan, careful, time.monotonic() - start_time)
            except EngineError as error:
                raise EngineBuildError(str(error)) from error

    def _start_host(self, guard: MemoryGuard) -> "closing[SubprocessProxy[EngineHost]]":
        refresh = self._monitor.progress.refresh
        return closing(SubprocessProxy(EngineHost, guard, refresh, self._on_jetson))


class BuiltEngine:
    """An engine that is loaded in a child process. `plan` is its serialized form."""

    def __init__(
        self,
        host: SubprocessProxy[EngineHost],
        monitor: BoardMonitor,
        plan: bytes,
        careful: bool,
        build_s: float,
    ) -> None:
        self.plan = plan
        self._host, self._monitor, self._careful, self._build_s = host, monitor, careful, build_s

    @property
    def uses_cuda_graph(self) -> bool:
        return self._host.call(EngineHost.has_cuda_graph)

    def measure_latency(self) -> Latency:
        return time_on_gpu(self, self._monitor, careful=self._careful, build_s=self._build_s)

    def time_calls(self, duration_s: float, sample_telemetry: TelemetrySampler) -> np.ndarray:
        return self._host.call_and_poll(sample_telemetry, EngineHost.time_calls, duration_s)

    def time_compute(self, duration_s: float, sample_telemetry: TelemetrySampler) -> np.ndarray:
        return self._host.call_and_poll(sample_telemetry, EngineHost.time_compute, duration_s)

    def open_bundle(self, directory: Path) -> "EnginePredictor":
        """Open the bundle in `directory`, which must contain its engine files, in the child."""
        predictor_class = get_predictor_class(get_task_name(read_manifest(directory)))
        info = self._host.call(EngineHost.open_bundle, predictor_class, directory)
        return EnginePredictor(self._host, self._monitor, info)


class EnginePredictor(Predictor):
    """A proxy for a bundle's Predictor in the child process, valid until `build_engine` exits."""

    def __init__(
        self, host: SubprocessProxy[EngineHost], monitor: BoardMonitor, info: PredictorInfo
    ) -> None:
        self._host, self._monitor = host, monitor
        self.input_size, self.resize_mode, self.group_size = info

    def predict_batch(
        self, pixels: np.ndarray, transforms: Sequence[ImageTransform]
    ) -> Sequence[Prediction]:
        return self._host.call(EngineHost.predict_batch, pixels, transforms)

    def compute_check_outputs(self, pixels: np.ndarray) -> np.ndarray:
        return self._host.call(EngineHost.compute_check_outputs, pixels)

    def run_self_check(self, directory: Path) -> None:
        """Raise unless the engines' outputs match the check.json in `directory`."""
        self._host.call(EngineHost.run_self_check, directory)

    def time_predictions(self, pixels: np.ndarray) -> Latency:
        """Time whole predictions of preprocessed images, one image after another."""
        calls_ms, board = self._monitor.run_unthrottled(
            lambda sample: self._host.call_and_poll(
                sample, EngineHost.time_predictions, pixels, timing.FULL_TIMING_S
            )
        )
        return summarize_timings(calls_ms, board=board)

    def time_paced(self) -> Latency:
        """Time resizing and prediction at `FRAMES_PER_S`. The clocks drop between frames."""
        duration_s, period_s = 2 * timing.FULL_TIMING_S, 1 / FRAMES_PER_S
        calls_ms, board = self._monitor.run_unthrottled(
            lambda sample: self._host.call_and_poll(
                sample, EngineHost.time_frames, FRAME_SIZE, duration_s, period_s
            )
        )
        return summarize_timings(calls_ms, board=board)


def _select_workspace_bytes(available_bytes: int) -> int:
    """Return a power of two, so that a small change in available memory gives the same engine."""
    return min(2 ** (max(available_bytes // 2, 1).bit_length() - 1), _MAX_WORKSPACE_BYTES)
