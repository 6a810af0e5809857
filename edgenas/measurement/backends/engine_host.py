"""The TensorRT operations of the child process, which must not import torch, onnx or scipy."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from edgenas.measurement.prediction_stream import PredictionStream
from edgenas.runner import timing
from edgenas.runner.images import ImageTransform, ResizeMode
from edgenas.runner.predictors.base import Prediction, Predictor
from edgenas.runner.self_check import check_outputs
from edgenas.runner.tensorrt.bindings import describe_platform, load_bindings
from edgenas.runner.tensorrt.builder import BuildOptions, build_engine
from edgenas.runner.tensorrt.engine import Engine


class PredictorInfo(NamedTuple):
    """The attributes of the child's Predictor that the parent needs for preprocessing."""

    input_size: tuple[int, int]
    resize_mode: ResizeMode
    group_size: int


class EngineHost:
    """Holds one built engine and, after `open_bundle`, a bundle's predictor.

    The timing methods return the milliseconds of each call.
    """

    def __init__(self, send_heartbeat: Callable[[], None]) -> None:
        self._bindings = load_bindings()
        self._bindings.on_message = send_heartbeat

    def describe_platform(self) -> dict[str, str]:
        return describe_platform()

    def build_engine(self, model: bytes, options: BuildOptions) -> bytes:
        """Build and load an engine, and return its plan."""
        plan = build_engine(self._bindings, model, options)
        self._engine = Engine(plan, options.max_batch)
        self._inputs = self._engine.create_random_inputs()
        return plan

    def time_calls(self, duration_s: float) -> np.ndarray:
        return timing.time_calls(lambda: self._engine.run(*self._inputs), duration_s)

    def time_compute(self, duration_s: float) -> np.ndarray:
        return timing.collect_timings(
            lambda: self._engine.measure_gpu_ms(*self._inputs), duration_s
        )

    def has_cuda_graph(self) -> bool:
        return self._engine.uses_cuda_graph

    def open_bundle(
        self, predictor_class: Callable[[Path], Predictor], directory: Path
    ) -> PredictorInfo:
        """Load the bundle's stored engines, exactly as a deployment does."""
        self._predictor = predictor = predictor_class(directory)
        return PredictorInfo(predictor.input_size, predictor.resize_mode, predictor.group_size)

    def compute_check_outputs(self, pixels: np.ndarray) -> np.ndarray:
        return self._predictor.compute_check_outputs(pixels)

    def predict_batch(
        self, pixels: np.ndarray, transforms: Sequence[ImageTransform]
    ) -> Sequence[Prediction]:
        return self._predictor.predict_batch(pixels, transforms)

    def run_self_check(self, directory: Path) -> None:
        check_outputs(self._predictor.compute_check_outputs, directory, self._predictor.input_size)

    def time_predictions(self, pixels: np.ndarray, duration_s: float) -> np.ndarray:
        stream = PredictionStream(pixels)
        return timing.time_calls(lambda: stream.predict_next(self._predictor), duration_s)

    def time_frames(self, size: tuple[int, int], duration_s: float, period_s: float) -> np.ndarray:
        """Time preprocessing and prediction of a BGR frame of `size`, once every `period_s`."""
        frame = np.random.default_rng(0).integers(256, size=(*size, 3), dtype=np.uint8)

        def predict_frame() -> None:
            pixels, transform = self._predictor.preprocess(frame, bgr=True)
            self._predictor.predict_batch(pixels[None], (transform,))

        return timing.time_calls(predict_frame, duration_s, period_s)
