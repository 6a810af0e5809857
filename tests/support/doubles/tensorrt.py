"""A double of TensorRT and its GPU, whose engines run in ONNX Runtime.

It has only the names, and accepts only the arguments, of the configured release's real bindings.
$TENSORRT_DOUBLE is the path of its JSON settings. Builds are logged in the same directory.
"""

import ctypes
import enum
import json
import math
import os
import signal
import threading
import time
from pathlib import Path

import libcuda
import numpy as np
import onnx
import onnxruntime

_SETTINGS_FILE = Path(os.environ["TENSORRT_DOUBLE"])
_BUILDS_FILE = _SETTINGS_FILE.with_name("builds.jsonl")
settings = json.loads(_SETTINGS_FILE.read_text())
__version__ = settings["version"]
_NAMES = json.loads(Path(__file__).with_name("tensorrt_names.json").read_text())[__version__]
_DATA_TYPES = {"float32": "FLOAT", "float16": "HALF", "int32": "INT32", "int64": "INT64"}
accessed_names = set()
"""The class members that have been read or set."""

driver = libcuda.Driver(settings["multiprocessors"])
_real_cdll = ctypes.CDLL
ctypes.CDLL = lambda name, *arguments, **options: (
    libcuda.Library(driver) if name == "libcuda.so.1" else _real_cdll(name, *arguments, **options)
)

if os.getpid() != settings["test_pid"]:
    # The clock counts only simulated GPU time and sleeps, so latencies are machine-independent.
    _real_sleep = time.sleep

    def _sleep(seconds):
        if threading.current_thread() is not threading.main_thread():
            return _real_sleep(seconds)
        driver.elapsed_ms += 1000 * seconds

    time.perf_counter, time.sleep = lambda: driver.elapsed_ms / 1000, _sleep


def _create_enum(name):
    return enum.Enum(name, _NAMES[name], type=_ConvertsToInt)


class _ConvertsToInt:
    def __int__(self):
        return self.value


BuilderFlag, DataType = _create_enum("BuilderFlag"), _create_enum("DataType")
MemoryPoolType, TensorIOMode = _create_enum("MemoryPoolType"), _create_enum("TensorIOMode")
NetworkDefinitionCreationFlag = _create_enum("NetworkDefinitionCreationFlag")


class _CheckedBinding:
    """Rejects the members and argument counts that the configured release does not have."""

    def __getattribute__(self, name):
        member = super().__getattribute__(name)
        if name.startswith("_"):
            return member
        parameters = self._require_member(name)
        if not callable(member) or parameters is None:
            return member

        def method(*arguments):
            required_count = sum(not parameter.endswith("=") for parameter in parameters.split())
            assert required_count <= len(arguments) <= len(parameters.split()), name
            return member(*arguments)

        return method

    def __setattr__(self, name, value):
        if not name.startswith("_"):
            self._require_member(name)
        super().__setattr__(name, value)

    def _require_member(self, name):
        class_name = next(base.__name__ for base in type(self).__mro__ if base.__name__ in _NAMES)
        if name not in _NAMES[class_name]:
            raise AttributeError(f"{class_name} has no {name} in TensorRT {__version__}")
        accessed_names.add(name)
        return _NAMES[class_name][name]


class ILogger(_CheckedBinding):
    Severity = _create_enum("ILogger.Severity")


class ITensor(_CheckedBinding):
    def __init__(self, value):
        self.name, tensor = value.name, value.type.tensor_type
        self.shape = [dim.dim_value or -1 for dim in tensor.shape.dim]
        self._dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)


class INetworkDefinition(_CheckedBinding):
    def __init__(self, flags):
        self._flags = [
            flag.name for flag in NetworkDefinitionCreationFlag if flags >> int(flag) & 1
        ]

    @property
    def num_inputs(self):
        return len(self._model.graph.input)

    def get_input(self, index):
        return ITensor(self._model.graph.input[index])


class OnnxParser(_CheckedBinding):
    def __init__(self, network, logger):
        self._network, self._errors = network, []

    def parse(self, model):
        self._network._model = onnx.load_from_string(model)
        known = {schema.name for schema in onnx.defs.get_all_schemas()}
        unknown = {node.op_type for node in self._network._model.graph.node} - known
        self._errors = [f"UNSUPPORTED_NODE: No importer registered for op: {op}" for op in unknown]
        return not self._errors

    @property
    def num_errors(self):
        return len(self._errors)

    def get_error(self, index):
        return self._errors[index]


class ITimingCache(_CheckedBinding):
    def __init__(self, content):
        self._content = content

    def serialize(self):
        return memoryview(self._content + b"t")


class IOptimizationProfile(_CheckedBinding):
    def set_shape(self, name, min_shape, optimal_shape, max_shape):
        self._max_batch = max_shape[0]


class IBuilderConfig(_CheckedBinding):
    builder_optimization_level = 3

    def __init__(self):
        self._flags, self._max_batch, self._cache = {"TF32"}, None, None

    def set_flag(self, flag):
        self._flags.add(flag.name)

    def clear_flag(self, flag):
        self._flags.discard(flag.name)

    def set_memory_pool_limit(self, pool, size):
        self._workspace = size

    def add_optimization_profile(self, profile):
        self._max_batch = profile._max_batch

    def create_timing_cache(self, content):
        return None if content.strip(b"t") else ITimingCache(content)

    def set_timing_cache(self, cache, ignore_mismatch):
        self._cache = cache
        return True


class Builder(_CheckedBinding):
    def __init__(self, logger):
        self._logger = logger

    def create_network(self, flags):
        return INetworkDefinition(flags)

    def create_builder_config(self):
        return IBuilderConfig()

    def create_optimization_profile(self):
        return IOptimizationProfile()

    def build_serialized_network(self, network, config):
        model, is_strongly_typed = network._model, "STRONGLY_TYPED" in network._flags
        assert is_strongly_typed or "EXPLICIT_BATCH" in network._flags
        assert not (is_strongly_typed and config._flags & {"FP16", "INT8"})
        assert (network.get_input(0).shape[0] == -1) == (config._max_batch is not None)
        record = {
            "flags": sorted(config._flags),
            "level": vars(config).get("builder_optimization_level"),
            "workspace": config._workspace,
            "earlier_timings": config._cache and len(config._cache._content),
            "pid": os.getpid(),
        }
        with _BUILDS_FILE.open("a") as file:
            print(json.dumps(record), file=file)
        fault = settings["faults"].get(str(len(_BUILDS_FILE.read_text().splitlines())))
        self._logger.log(ILogger.Severity.VERBOSE, "Timing a tactic")
        if fault == "error":
            self._logger.log(
                ILogger.Severity.ERROR, "Error Code 10: Could not find any implementation"
            )
            return None
        if fault == "crash":
            os.kill(os.getpid(), signal.SIGSEGV)
        if fault in ("hang", "hog"):
            self._allocation = b"x" * 2**30 if fault == "hog" else b""
            threading.Event().wait()
        header = [__version__, driver.multiprocessors, config._max_batch, fault == "wrong"]
        return memoryview(json.dumps(header).encode() + b"\n" + model.SerializeToString())


class Runtime(_CheckedBinding):
    def __init__(self, logger):
        self._logger = logger

    def deserialize_cuda_engine(self, plan):
        header, _, model = plan.partition(b"\n")
        version, multiprocessors, max_batch, reverses_outputs = json.loads(header)
        if [version, multiprocessors] != [__version__, driver.multiprocessors]:
            self._logger.log(ILogger.Severity.ERROR, "The engine plan file is not compatible")
            return None
        return ICudaEngine(model, max_batch, reverses_outputs)


class ICudaEngine(_CheckedBinding):
    def __init__(self, model, max_batch, reverses_outputs):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        # Without optimization, its rounding differs from that of the sessions it is compared with.
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        self._session = onnxruntime.InferenceSession(model, options)
        self._max_batch, self._reverses_outputs = max_batch, reverses_outputs
        graph = onnx.load_from_string(model).graph
        self._inputs = [value.name for value in graph.input]
        self._tensors = {value.name: ITensor(value) for value in (*graph.input, *graph.output)}
        convolution_count = sum(node.op_type == "Conv" for node in graph.node)
        weight_count = sum(math.prod(tensor.dims) for tensor in graph.initializer)
        self._latency_ms = settings["slowdown"] * (
            1 + 0.1 * convolution_count + weight_count / 50_000
        )
        self.num_io_tensors = len(self._tensors)

    def get_tensor_name(self, index):
        return list(self._tensors)[index]

    def get_tensor_shape(self, name):
        return self._tensors[name].shape

    def get_tensor_dtype(self, name):
        return DataType[_DATA_TYPES[self._tensors[name]._dtype.name]]

    def get_tensor_mode(self, name):
        return TensorIOMode.INPUT if name in self._inputs else TensorIOMode.OUTPUT

    def create_execution_context(self):
        return IExecutionContext(self)


class IExecutionContext(_CheckedBinding):
    def __init__(self, engine):
        self._engine, self._addresses, self._batch = engine, {}, None
        self._is_warm, self._cached_inputs, self._cached_outputs = False, None, None

    def set_tensor_address(self, name, address):
        self._addresses[name] = address
        return True

    def set_input_shape(self, name, shape):
        self._batch, self._is_warm = shape[0], False
        return 1 <= shape[0] <= self._engine._max_batch

    def execute_async_v3(self, stream):
        assert self._is_warm or not driver.is_capturing, "the first call cannot be captured"
        self._is_warm, batch = True, self._batch
        arrays = {name: self._get_array(name) for name in self._engine._tensors}
        inputs = {name: arrays.pop(name) for name in self._engine._inputs}

        def compute():
            assert batch == self._batch, "the context changed after this was captured"
            key = b"".join(array.tobytes() for array in inputs.values())
            if key != self._cached_inputs:
                self._cached_inputs = key
                self._cached_outputs = self._engine._session.run(list(arrays), inputs)
            for array, values in zip(arrays.values(), self._cached_outputs):  # noqa: B905 - Python 3.8
                array[...] = values[..., ::-1] if self._engine._reverses_outputs else values
            driver.elapsed_ms += self._engine._latency_ms

        driver.enqueue(stream, compute)
        return True

    def _get_array(self, name):
        tensor = self._engine._tensors[name]
        shape = [self._batch if side == -1 else side for side in tensor.shape]
        memory = driver.resources[self._addresses[name]]
        return np.frombuffer(memory, tensor._dtype, math.prod(shape)).reshape(shape)
