"""Creates the latency backend that a profile names."""

from edgenas.core.progress import ProgressReporter
from edgenas.device.detection import Machine
from edgenas.device.profiles import LatencySettings
from edgenas.measurement.backend import Backend
from edgenas.measurement.board_monitor import BoardMonitor


def create_backend(
    settings: LatencySettings, machine: Machine, progress: ProgressReporter
) -> Backend:
    """Return the backend for `settings.runtime`, importing only that runtime."""
    monitor = BoardMonitor(machine, progress, uses_gpu=settings.runtime != "onnxruntime")
    if settings.runtime == "tensorrt":
        from edgenas.measurement.backends.tensorrt import TensorRTBackend

        return TensorRTBackend(machine, settings.precision, monitor)
    if settings.runtime == "torch":
        from edgenas.measurement.backends.torch_cuda_graph import TorchGraphBackend

        return TorchGraphBackend(settings.precision, monitor)
    from edgenas.measurement.backends.onnxruntime import OnnxRuntimeBackend

    return OnnxRuntimeBackend(machine.cpu, settings, monitor)
