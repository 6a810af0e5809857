"""The ONNX Runtime backend, on the CPU."""

import time
from collections.abc import Callable
from functools import partial

import numpy as np
import onnx
import onnxruntime

from edgenas.core.errors import EdgenasError
from edgenas.core.records import Latency, MeasurementConditions
from edgenas.device.guard import MemoryGuard
from edgenas.device.profiles import LatencySettings
from edgenas.measurement import timing
from edgenas.measurement.backend import BenchmarkModel
from edgenas.measurement.board_monitor import BoardMonitor
from edgenas.measurement.prediction_stream import PredictionStream
from edgenas.measurement.reference import build_reference_model
from edgenas.measurement.timing import TimingConfig, TimingFunction
from edgenas.onnx_graph.analysis import estimate_runtime_bytes
from edgenas.runner.onnxruntime_backend import open_session
from edgenas.runner.predictors.base import Predictor


class OnnxRuntimeBackend:
    """Times models against the reference model, which corrects for drift in the CPU's speed."""

    def __init__(self, cpu: str, settings: LatencySettings, monitor: BoardMonitor) -> None:
        self._monitor = monitor
        self.conditions = MeasurementConditions(
            device=f"CPU: {cpu}",
            runtime="onnxruntime",
            runtime_version=onnxruntime.__version__,
            precision=settings.precision,
            threads=settings.threads,
            power_mode=monitor.power_mode,
        )

    def calibrate(self) -> float:
        return timing.time_reference(self._load_reference)

    def measure_latency(
        self,
        benchmark_model: BenchmarkModel,
        guard: MemoryGuard,
        reference_ms: float | None,
        *,
        careful: bool,
    ) -> Latency:
        model = benchmark_model.model
        guard.require_memory(estimate_runtime_bytes(model), "Timing the model")
        config = timing.CAREFUL if careful else timing.QUICK
        return self._time_against_reference(lambda: self.load_model(model), reference_ms, config)

    def time_predictions(
        self,
        load_predictor: Callable[[], Predictor],
        pixels: np.ndarray,
        reference_ms: float | None,
    ) -> Latency:
        """Carefully time whole predictions of preprocessed images, one image after another.

        `load_predictor` is called several times, and must create new sessions each time.
        """
        stream = PredictionStream(pixels)

        def load_timing_function() -> TimingFunction:
            return _create_timing_function(partial(stream.predict_next, load_predictor()))

        return self._time_against_reference(load_timing_function, reference_ms, timing.CAREFUL)

    def load_model(self, model: onnx.ModelProto) -> TimingFunction:
        """Open a session for `model`, and return a function that times it on random inputs."""
        rng = np.random.default_rng(0)
        types = {value.name: value.type.tensor_type.elem_type for value in model.graph.input}
        session = open_session(model.SerializeToString(), self.conditions.threads)
        try:
            inputs = {
                value.name: rng.random(value.shape).astype(
                    onnx.helper.tensor_dtype_to_np_dtype(types[value.name])
                )
                for value in session.get_inputs()
            }
            session.run(None, inputs)
        except Exception as error:  # ONNX Runtime's errors share no narrower base class
            raise EdgenasError(f"ONNX Runtime cannot run the model: {error}") from error
        return _create_timing_function(partial(session.run, None, inputs))

    def _load_reference(self) -> TimingFunction:
        return self.load_model(build_reference_model())

    def _time_against_reference(
        self, load: Callable[[], TimingFunction], reference_ms: float | None, config: TimingConfig
    ) -> Latency:
        assert reference_ms is not None
        latency, _ = self._monitor.run_unthrottled(
            lambda sample: timing.time_against_reference(
                load, self._load_reference, reference_ms, config
            )
        )
        return latency


def _create_timing_function(call: Callable[[], object]) -> TimingFunction:
    def time_calls(call_count: int) -> np.ndarray:
        timestamps_ns = [time.perf_counter_ns()]
        for _ in range(call_count):
            call()
            timestamps_ns.append(time.perf_counter_ns())
        return np.diff(timestamps_ns) / 1e6

    return time_calls
