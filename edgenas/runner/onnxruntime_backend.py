"""ONNX Runtime sessions on the CPU, for timing, calibration, verification and prediction."""

from __future__ import annotations

from typing import Any

from .errors import EdgenasError

_FATAL_LOG_SEVERITY = 4


def open_session(model: bytes, threads: int) -> Any:
    """Return an InferenceSession for a serialized `model`. `threads=0` uses every core."""
    try:
        import onnxruntime  # optional on a board that runs TensorRT engines
    except ImportError as error:
        raise EdgenasError(
            f"ONNX Runtime cannot be imported ({error}). Install onnxruntime or, on a board with "
            "TensorRT, build an engine with `python3 run.py --build`."
        ) from error
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = _FATAL_LOG_SEVERITY  # errors are raised; a log would repeat them
    # The default INT8 kernels overflow on an x86 without VNNI.
    options.add_session_config_entry("session.x64quantprecision", "1")
    try:
        return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    except Exception as error:  # ONNX Runtime's errors share no narrower base class
        raise EdgenasError(f"ONNX Runtime cannot load the model: {error}") from error
