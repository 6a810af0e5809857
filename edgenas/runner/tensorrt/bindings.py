"""Imports TensorRT and collects its error log."""

from __future__ import annotations

import functools
import importlib
from collections import deque
from typing import Any, Callable

from ..errors import EngineError, TensorRTUnavailableError
from .cuda import open_gpu

_MAX_LOGGED_ERRORS = 6


class Bindings:
    """The tensorrt module, its logger and the most recent errors that it logged."""

    def __init__(self, trt: Any) -> None:
        self.trt = trt
        self.errors: deque[str] = deque(maxlen=_MAX_LOGGED_ERRORS)
        self.on_message: Callable[[], None] = lambda: None
        """Called for every log message. A build logs continuously, so this is its heartbeat."""
        warning_severity = int(trt.ILogger.Severity.WARNING)

        def log(logger: object, severity: Any, message: str) -> None:
            self.on_message()
            if int(severity) < warning_severity:
                self.errors.append(message.strip())

        # TensorRT takes one logger per process, and it must outlive everything else.
        self.logger = type("Logger", (trt.ILogger,), {"log": log})()

    def create_error(self, action: str, *details: str) -> EngineError:
        """Return an error for a failed `action`, with `details` and the logged errors.

        TensorRT reports failure by returning None or False, and gives the reason only in its log.
        """
        messages = " | ".join(dict.fromkeys([*details, *self.errors])) or "no error was logged."
        self.errors.clear()
        return EngineError(f"TensorRT {self.trt.__version__} could not {action}: {messages}")


@functools.lru_cache(None)
def load_bindings() -> Bindings:
    """Import TensorRT once per process. Raises TensorRTUnavailableError."""
    try:
        trt = importlib.import_module("tensorrt")
    except (ImportError, OSError) as error:
        raise TensorRTUnavailableError(
            f"TensorRT cannot be imported ({error}). On a Jetson it comes from `sudo apt install "
            "python3-libnvinfer`, and a venv needs --system-site-packages to see it."
        ) from error
    if tuple(map(int, trt.__version__.split(".")[:2])) < (8, 5):
        raise TensorRTUnavailableError(
            f"TensorRT {trt.__version__} is too old: the minimum version is 8.5 (JetPack 5.1)."
        )
    return Bindings(trt)


def describe_platform() -> dict[str, str]:
    """Return the TensorRT version and the GPU. An engine is valid only for that pair."""
    return {"tensorrt": load_bindings().trt.__version__, "gpu": open_gpu().name}
