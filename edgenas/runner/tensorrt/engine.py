"""A loaded TensorRT engine, called synchronously with NumPy arrays."""

from __future__ import annotations

import threading
import weakref
from contextlib import ExitStack
from typing import Sequence

import numpy as np

from ..errors import EngineError
from .bindings import load_bindings
from .cuda import CU_STREAM_NON_BLOCKING, Buffer, open_gpu

# `trt.nptype` is broken on TensorRT 8.5 with NumPy 1.24 to 1.26.
_DTYPES = {"FLOAT": "float32", "HALF": "float16", "BOOL": "bool"}
_DTYPES.update({name: name.lower() for name in ("INT8", "UINT8", "INT32", "INT64")})


class Engine:
    """A thread-safe engine. Every tensor's shape is static, except possibly its batch axis (0)."""

    def __init__(self, plan: bytes, max_batch: int = 1) -> None:
        self._bindings, self._gpu = load_bindings(), open_gpu()
        self._gpu.set_current_context()
        self._lock = threading.Lock()
        self._runtime = self._bindings.trt.Runtime(self._bindings.logger)
        self._engine = self._runtime.deserialize_cuda_engine(plan)
        context = None if self._engine is None else self._engine.create_execution_context()
        if context is None:
            raise self._bindings.create_error("load the engine")
        self._context = context
        cleanup, self._graph_cleanup = ExitStack(), ExitStack()
        weakref.finalize(self, cleanup.close)
        create_handle = self._gpu.create_handle
        self._stream = create_handle(
            cleanup, "cuStreamCreate", "cuStreamDestroy_v2", CU_STREAM_NON_BLOCKING
        )
        self._events = [
            create_handle(cleanup, "cuEventCreate", "cuEventDestroy_v2", 0) for _ in range(2)
        ]
        self._inputs: list[_Tensor] = []
        self._outputs: list[_Tensor] = []
        for name in map(self._engine.get_tensor_name, range(self._engine.num_io_tensors)):
            shape = self._engine.get_tensor_shape(name)
            data_type = self._engine.get_tensor_dtype(name)
            tensor = _Tensor(name, tuple(shape), data_type.name, max_batch, cleanup)
            self._context.set_tensor_address(name, tensor.buffer.address)
            is_input = self._engine.get_tensor_mode(name) == self._bindings.trt.TensorIOMode.INPUT
            (self._inputs if is_input else self._outputs).append(tensor)
        cleanup.push(self._graph_cleanup)
        self._batch_size = self._calls_at_batch_size = 0
        self._cuda_graph: int | None = None

    @property
    def uses_cuda_graph(self) -> bool:
        return self._cuda_graph is not None

    def create_random_inputs(self) -> list[np.ndarray]:
        """Return the arguments of `run` for a batch of 1."""
        sample = np.random.RandomState(0).random_sample
        return [
            np.asarray(sample(tensor.resolve_shape(1)), tensor.dtype) for tensor in self._inputs
        ]

    def run(self, *inputs: np.ndarray) -> list[np.ndarray]:
        """Run the engine on `inputs`. Inputs and outputs are in the engine's tensor order."""
        with self._lock:
            self._execute(inputs, is_timed=False)
            return [tensor.host.copy() for tensor in self._outputs]

    def run_graph(self, inputs: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Run the engine as a GraphRunner, by name: TensorRT does not guarantee tensor order."""
        outputs = self.run(*(inputs[tensor.name] for tensor in self._inputs))
        return {tensor.name: array for tensor, array in zip(self._outputs, outputs)}

    def measure_gpu_ms(self, *inputs: np.ndarray) -> float:
        """Run the engine and return its time without the copies: trtexec's "GPU Compute Time"."""
        with self._lock:
            self._execute(inputs, is_timed=True)
            return float(self._gpu.get_result("cuEventElapsedTime", *self._events))

    def _execute(self, inputs: Sequence[np.ndarray], is_timed: bool) -> None:
        call, stream = self._gpu.call, self._stream
        self._gpu.set_current_context()
        self._prepare_batch(len(inputs[0]) if self._inputs[0].is_dynamic else 1)
        for tensor, array in zip(self._inputs, inputs):
            tensor.host[...] = array
            buffer, size_bytes = tensor.buffer, tensor.host.nbytes
            call("cuMemcpyHtoDAsync_v2", buffer.address, buffer.host_address, size_bytes, stream)
        if is_timed:
            call("cuEventRecord", self._events[0], stream)
        if self._cuda_graph is not None:
            call("cuGraphLaunch", self._cuda_graph, stream)
        elif not self._enqueue():
            raise self._bindings.create_error("run the engine")
        if is_timed:
            call("cuEventRecord", self._events[1], stream)
        for tensor in self._outputs:
            buffer, size_bytes = tensor.buffer, tensor.host.nbytes
            call("cuMemcpyDtoHAsync_v2", buffer.host_address, buffer.address, size_bytes, stream)
        call("cuStreamSynchronize", stream)

    def _prepare_batch(self, batch_size: int) -> None:
        """Set the input shapes, and capture a CUDA graph on the second call with those shapes."""
        if batch_size != self._batch_size:
            # A CUDA graph captures the context's state, so a shape change invalidates it.
            self._graph_cleanup.close()
            self._cuda_graph, self._batch_size, self._calls_at_batch_size = None, 0, 0
            for tensor in self._inputs:
                shape = tensor.resolve_shape(batch_size)
                if tensor.is_dynamic and not self._context.set_input_shape(tensor.name, shape):
                    raise self._bindings.create_error(f"set a batch size of {batch_size}")
            for tensor in self._inputs + self._outputs:
                tensor.host = tensor.buffer.get_host_view(
                    tensor.resolve_shape(batch_size), tensor.dtype
                )
            self._batch_size = batch_size
        self._calls_at_batch_size += 1
        # The first call at a shape does setup work that cannot be captured.
        if self._calls_at_batch_size == 2:
            self._cuda_graph = self._gpu.capture_graph(
                self._graph_cleanup, self._stream, self._enqueue
            )

    def _enqueue(self) -> bool:
        return bool(self._context.execute_async_v3(self._stream))


class _Tensor:
    """An input or output of an engine, with buffers for `max_batch`."""

    host: np.ndarray

    def __init__(
        self, name: str, shape: tuple[int, ...], data_type: str, max_batch: int, cleanup: ExitStack
    ) -> None:
        if data_type not in _DTYPES or -1 in shape[1:]:
            raise EngineError(
                f"The engine's tensor {name!r} is {data_type} of shape {shape}. "
                f"The type must be one of {', '.join(_DTYPES)}, and only axis 0 may be dynamic."
            )
        self.name, self.dtype, self._shape = name, _DTYPES[data_type], shape
        self.is_dynamic = shape[:1] == (-1,)
        size_bytes = int(np.prod(self.resolve_shape(max_batch))) * np.dtype(self.dtype).itemsize
        self.buffer = Buffer(open_gpu(), cleanup, size_bytes)

    def resolve_shape(self, batch_size: int) -> tuple[int, ...]:
        return (batch_size, *self._shape[1:]) if self.is_dynamic else self._shape
