"""A CUDA driver double that uses host memory. A stream's work runs when it is synchronized."""

import ctypes
import itertools
import traceback

_INVALID_VALUE, _CAPTURE_INVALIDATED = 1, 901


class Driver:
    """Implements the driver functions as methods that return a status code, or None for 0."""

    def __init__(self, multiprocessors):
        self.multiprocessors = multiprocessors
        self.resources = {}
        """The resources that have been created and not yet destroyed, by handle."""
        self.elapsed_ms = 0.0
        """The simulated GPU time that has elapsed."""
        self.graph_launch_count = 0
        self.can_capture = True
        self._handles = itertools.count(1)
        self._captured = None

    def enqueue(self, stream, work):
        (self.resources[stream] if self._captured is None else self._captured).append(work)

    @property
    def is_capturing(self):
        return self._captured is not None

    def _create(self, out, value):
        out[0] = handle = next(self._handles)
        self.resources[handle] = value

    def _allocate(self, out, size):
        memory = ctypes.create_string_buffer(size)
        out[0] = ctypes.addressof(memory)
        self.resources[out[0]] = memory

    def _destroy(self, handle):
        del self.resources[handle]

    def _copy(self, target, source, size, stream):
        assert size <= min(len(self.resources[target]), len(self.resources[source]))

        def copy():
            self.elapsed_ms += 0.05
            ctypes.memmove(target, source, size)

        self.enqueue(stream, copy)

    cuMemAlloc_v2 = cuMemAllocHost_v2 = _allocate
    cuMemcpyHtoDAsync_v2 = cuMemcpyDtoHAsync_v2 = _copy
    cuMemFree_v2 = cuMemFreeHost = cuStreamDestroy_v2 = cuEventDestroy_v2 = _destroy
    cuGraphDestroy = cuGraphExecDestroy = _destroy

    def cuInit(self, flags):
        assert flags == 0

    def cuDeviceGet(self, out, ordinal):
        out[0] = ordinal

    def cuDeviceGetName(self, text, length, device):
        ctypes.memmove(text, b"Orin\0", 5)

    def cuDeviceGetAttribute(self, out, attribute, device):
        out[0] = self.multiprocessors

    def cuDevicePrimaryCtxRetain(self, out, device):
        out[0] = 77

    def cuCtxSetCurrent(self, context):
        assert context == 77

    def cuGetErrorName(self, status, out):
        out[0] = b"CUDA_ERROR_INVALID_VALUE"

    def cuStreamCreate(self, out, flags):
        self._create(out, [])

    def cuStreamSynchronize(self, stream):
        assert not self.is_capturing
        while self.resources[stream]:
            self.resources[stream].pop(0)()

    def cuEventCreate(self, out, flags):
        self._create(out, None)

    def cuEventRecord(self, event, stream):
        self.enqueue(stream, lambda: self.resources.update({event: self.elapsed_ms}))

    def cuEventElapsedTime(self, out, start, end):
        out[0] = self.resources[end] - self.resources[start]

    def cuStreamBeginCapture_v2(self, stream, mode):
        self._captured = []

    def cuStreamEndCapture(self, stream, out):
        captured, self._captured = self._captured, None
        return self._create(out, captured) if self.can_capture else _CAPTURE_INVALIDATED

    def cuGraphInstantiateWithFlags(self, out, graph, flags):
        self._create(out, list(self.resources[graph]))

    def cuGraphLaunch(self, graph, stream):
        self.graph_launch_count += 1
        self.resources[stream] += self.resources[graph]


class _Function:
    """Calls a method through a C function pointer with the `argtypes` that the caller set."""

    def __init__(self, method):
        self._method = method

    def __setattr__(self, name, value):
        if name == "argtypes":
            self._pointer = ctypes.CFUNCTYPE(ctypes.c_int, *value)(self._call_method)
        super().__setattr__(name, value)

    def __call__(self, *arguments):
        return self._pointer(*arguments)

    def _call_method(self, *arguments):
        try:
            return self._method(*arguments) or 0
        except Exception:
            traceback.print_exc()
            return _INVALID_VALUE


class Library:
    """Replaces `ctypes.CDLL("libcuda.so.1")`."""

    def __init__(self, driver):
        self._driver = driver

    def __getattr__(self, name):
        return _Function(getattr(self._driver, name))
