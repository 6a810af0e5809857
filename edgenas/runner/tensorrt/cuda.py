"""ctypes bindings of the CUDA driver calls that an engine needs. JetPack ships none."""

from __future__ import annotations

import ctypes
import functools
from contextlib import ExitStack
from ctypes import POINTER, byref, c_char_p, c_float, c_int, c_size_t, c_uint, c_uint64, c_void_p
from typing import Any, Callable

import numpy as np

from ..errors import EngineError, TensorRTUnavailableError

_HANDLE_POINTER = POINTER(c_void_p)
# A driver symbol's signature never changes. All of these exist in CUDA 11.4 (JetPack 5).
ARGUMENT_TYPES: dict[str, list[Any]] = {
    "cuCtxSetCurrent": [c_void_p],
    "cuDeviceGet": [POINTER(c_int), c_int],
    "cuDeviceGetAttribute": [POINTER(c_int), c_int, c_int],
    "cuDeviceGetName": [POINTER(ctypes.c_char), c_int, c_int],
    "cuDevicePrimaryCtxRetain": [_HANDLE_POINTER, c_int],
    "cuEventCreate": [_HANDLE_POINTER, c_uint],
    "cuEventDestroy_v2": [c_void_p],
    "cuEventElapsedTime": [POINTER(c_float), c_void_p, c_void_p],
    "cuEventRecord": [c_void_p, c_void_p],
    "cuGetErrorName": [c_int, POINTER(c_char_p)],
    "cuGraphDestroy": [c_void_p],
    "cuGraphExecDestroy": [c_void_p],
    "cuGraphInstantiateWithFlags": [_HANDLE_POINTER, c_void_p, c_uint64],
    "cuGraphLaunch": [c_void_p, c_void_p],
    "cuInit": [c_uint],
    "cuMemAllocHost_v2": [_HANDLE_POINTER, c_size_t],
    "cuMemAlloc_v2": [POINTER(c_uint64), c_size_t],
    "cuMemFreeHost": [c_void_p],
    "cuMemFree_v2": [c_uint64],
    "cuMemcpyDtoHAsync_v2": [c_void_p, c_uint64, c_size_t, c_void_p],
    "cuMemcpyHtoDAsync_v2": [c_uint64, c_void_p, c_size_t, c_void_p],
    "cuStreamBeginCapture_v2": [c_void_p, c_int],
    "cuStreamCreate": [_HANDLE_POINTER, c_uint],
    "cuStreamDestroy_v2": [c_void_p],
    "cuStreamEndCapture": [c_void_p, _HANDLE_POINTER],
    "cuStreamSynchronize": [c_void_p],
}
CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT = 16
CU_STREAM_NON_BLOCKING = 1
CU_STREAM_CAPTURE_MODE_THREAD_LOCAL = 1


class Gpu:
    """The first visible GPU, in the primary context, which TensorRT shares."""

    def __init__(self) -> None:
        library = ctypes.CDLL("libcuda.so.1")
        self._functions = {name: getattr(library, name) for name in ARGUMENT_TYPES}
        for name, function in self._functions.items():
            function.argtypes = ARGUMENT_TYPES[name]
        self.call("cuInit", 0)
        device = self.get_result("cuDeviceGet", 0)
        self._context = self.get_result("cuDevicePrimaryCtxRetain", device)
        device_name = ctypes.create_string_buffer(256)
        self.call("cuDeviceGetName", device_name, len(device_name), device)
        multiprocessor_count = self.get_result(
            "cuDeviceGetAttribute", CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, device
        )
        # Every Orin module has the same device name, so the count tells them apart.
        self.name = f"{device_name.value.decode()} with {multiprocessor_count} multiprocessors"

    def call(self, name: str, *arguments: Any) -> None:
        """Call the driver function `name`, and raise EngineError if it fails."""
        status = self._functions[name](*arguments)
        if status:
            error_name = c_char_p()
            self._functions["cuGetErrorName"](status, byref(error_name))
            reason = error_name.value.decode() if error_name.value else status
            raise EngineError(f"{name} failed: {reason}.")

    def get_result(self, name: str, *arguments: Any) -> Any:
        """Call a driver function whose first parameter is an output, and return that output."""
        result = ARGUMENT_TYPES[name][0]._type_()
        self.call(name, byref(result), *arguments)
        return result.value

    def create_handle(self, cleanup: ExitStack, create: str, destroy: str, *arguments: Any) -> int:
        """Call the driver function `create`, and register `destroy` with `cleanup`."""
        handle: int = self.get_result(create, *arguments)
        cleanup.callback(self._functions[destroy], handle)
        return handle

    def set_current_context(self) -> None:
        """Bind the primary context to the calling thread."""
        self.call("cuCtxSetCurrent", self._context)

    def capture_graph(
        self, cleanup: ExitStack, stream: int, enqueue: Callable[[], bool]
    ) -> int | None:
        """Return a CUDA graph of the work that `enqueue` issues, or None if capture fails."""
        self.call("cuStreamBeginCapture_v2", stream, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)
        graph = c_void_p()
        try:
            was_enqueued = enqueue()
        finally:
            status = self._functions["cuStreamEndCapture"](stream, byref(graph))
        if status:
            return None
        cleanup.callback(self._functions["cuGraphDestroy"], graph)
        if not was_enqueued:
            return None
        return self.create_handle(
            cleanup, "cuGraphInstantiateWithFlags", "cuGraphExecDestroy", graph, 0
        )


class Buffer:
    """GPU memory, and page-locked host memory of the same size for fast copies."""

    def __init__(self, gpu: Gpu, cleanup: ExitStack, size_bytes: int) -> None:
        self.address = gpu.create_handle(cleanup, "cuMemAlloc_v2", "cuMemFree_v2", size_bytes)
        self.host_address = gpu.create_handle(
            cleanup, "cuMemAllocHost_v2", "cuMemFreeHost", size_bytes
        )
        self._host: Any = (ctypes.c_char * size_bytes).from_address(self.host_address)

    def get_host_view(self, shape: tuple[int, ...], dtype: str) -> np.ndarray:
        return np.frombuffer(self._host, dtype, int(np.prod(shape))).reshape(shape)


@functools.lru_cache(None)
def open_gpu() -> Gpu:
    """Initialize the driver once per process. Raises TensorRTUnavailableError."""
    try:
        return Gpu()
    except (OSError, AttributeError, EngineError) as error:
        raise TensorRTUnavailableError(
            f"TensorRT has no GPU available ({str(error).rstrip('.')}). In a container, pass "
            "--runtime nvidia; on a Jetson, your user must be in the groups video and render."
        ) from error
