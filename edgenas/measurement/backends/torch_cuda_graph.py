"""The PyTorch CUDA graph backend, for a GPU without TensorRT."""

import copy
from collections.abc import Sequence

import numpy as np
import onnx
import torch
from torch import Tensor, nn

from edgenas.core.errors import EdgenasError
from edgenas.core.records import Latency, MeasurementConditions, Precision
from edgenas.device.guard import InsufficientMemoryError, MemoryGuard
from edgenas.measurement.backend import BenchmarkModel
from edgenas.measurement.board_monitor import BoardMonitor, TelemetrySampler
from edgenas.measurement.gpu_timing import time_on_gpu
from edgenas.onnx_graph.analysis import estimate_runtime_bytes
from edgenas.runner import timing
from edgenas.training.step.oom import retry_on_oom
from edgenas.training.step.plan import require_cuda

_DTYPES = {"fp32": torch.float32, "fp16": torch.float16}
_CALLS_BEFORE_CAPTURE = 3


class TorchGraphBackend:
    """Times the torch module that an ONNX graph was converted from, as one CUDA graph."""

    def __init__(self, precision: Precision, monitor: BoardMonitor) -> None:
        if precision not in _DTYPES:
            raise EdgenasError(f"Timing {precision} on a GPU needs TensorRT and --profile cuda.")
        require_cuda()
        monitor.progress.show_warning(
            "Timing PyTorch's CUDA graphs. With TensorRT installed, the cuda profile times "
            "engines, which are usually faster."
        )
        self._monitor = monitor
        self.conditions = MeasurementConditions(
            device=torch.cuda.get_device_name(),
            runtime="torch",
            runtime_version=str(torch.__version__),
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
        module, dtype = benchmark_model.network, _DTYPES[self.conditions.precision]
        if module is None:
            raise EdgenasError(
                "PyTorch cannot run an ONNX file. Install TensorRT, or use --profile cpu."
            )
        guard.require_memory(estimate_runtime_bytes(benchmark_model.model), "Timing the model")
        inputs = create_module_inputs(benchmark_model.model)

        def raise_memory_error(reason: str) -> None:
            raise InsufficientMemoryError(f"The model could not be timed: {reason}.")

        captured = retry_on_oom(lambda: _CapturedModule(module, inputs, dtype), raise_memory_error)
        return time_on_gpu(captured, self._monitor, careful=careful)


def create_module_inputs(model: onnx.ModelProto) -> list[Tensor]:
    """Return a CPU tensor with the shape and dtype of each of the graph's inputs.

    Floats are uniform in 0..1. Integers are 0, which is a valid index into any embedding.
    """
    inputs = []
    for value in model.graph.input:
        tensor_type = value.type.tensor_type
        shape = [dim.dim_value for dim in tensor_type.shape.dim]
        dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor_type.elem_type)
        zeros = torch.from_numpy(np.zeros(shape, dtype))
        inputs.append(torch.rand_like(zeros) if zeros.is_floating_point() else zeros)
    return inputs


def run_module(module: nn.Module, inputs: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
    """Call `module` with its float inputs cast to `dtype`, and return float outputs as FP32."""
    outputs = module(*(_cast_input(tensor, dtype) for tensor in inputs))
    if isinstance(outputs, Tensor):
        outputs = [outputs]
    return [tensor.float() if tensor.is_floating_point() else tensor for tensor in outputs]


def _cast_input(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    if not tensor.is_floating_point():
        return tensor
    memory_format = torch.channels_last if tensor.ndim == 4 else torch.preserve_format
    return tensor.to(dtype, memory_format=memory_format)


class _CapturedModule:
    """A LoadedModel: a module's CUDA graph, with pinned host buffers for its inputs and outputs."""

    uses_cuda_graph = True

    @torch.no_grad()
    def __init__(self, module: nn.Module, inputs: Sequence[Tensor], dtype: torch.dtype) -> None:
        # The graph holds pointers to these weights, so they must live as long as the graph.
        self._module = copy.deepcopy(module).eval().to("cuda", dtype)
        self._module.to(memory_format=torch.channels_last)
        device_inputs = [tensor.cuda() for tensor in inputs]

        self._graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.backends.cudnn.flags(enabled=True, benchmark=True, allow_tf32=False):
            with torch.cuda.stream(stream):
                for _ in range(_CALLS_BEFORE_CAPTURE):
                    run_module(self._module, device_inputs, dtype)
            with torch.cuda.graph(self._graph, stream=stream):
                outputs = run_module(self._module, device_inputs, dtype)
        # (destination, source) pairs.
        self._input_copies = list(zip(device_inputs, map(Tensor.pin_memory, inputs), strict=True))
        self._output_copies = [
            (torch.empty(output.shape, dtype=output.dtype).pin_memory(), output)
            for output in outputs
        ]

    def time_calls(self, duration_s: float, sample_telemetry: TelemetrySampler) -> np.ndarray:
        def run_with_copies() -> None:
            for destination, source in self._input_copies:
                destination.copy_(source, non_blocking=True)
            self._graph.replay()
            for destination, source in self._output_copies:
                destination.copy_(source, non_blocking=True)
            torch.cuda.current_stream().synchronize()

        times_ms = timing.time_calls(run_with_copies, duration_s)
        sample_telemetry()
        return times_ms

    def time_compute(self, duration_s: float, sample_telemetry: TelemetrySampler) -> np.ndarray:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))

        def measure_ms() -> float:
            start.record()
            self._graph.replay()
            end.record()
            end.synchronize()
            return float(start.elapsed_time(end))

        return timing.collect_timings(measure_ms, duration_s)
