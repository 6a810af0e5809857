"""`edgenas measure`."""

from pathlib import Path
from typing import Any

from edgenas.core.errors import EdgenasError
from edgenas.core.options import PathLike, parse_size, validate_options
from edgenas.core.progress import ProgressReporter, print_warning
from edgenas.core.records import Architecture, ImageSize
from edgenas.core.summary import summarize_latency
from edgenas.device.detection import detect_machine
from edgenas.device.guard import MemoryGuard
from edgenas.device.profiles import select_profile
from edgenas.measurement.backend import BenchmarkModel
from edgenas.measurement.factory import create_backend
from edgenas.measurement.meter import LatencyMeter
from edgenas.onnx_graph.analysis import UncountableError, count_macs_by_node, count_stored_weights
from edgenas.onnx_graph.loading import load_with_fixed_shapes
from edgenas.onnx_graph.precision import convert_precision, detect_precision
from edgenas.runner.bundle import MANIFEST_NAME, BundleReader
from edgenas.runner.registry import list_graph_names
from edgenas.tasks.classification.source import MAX_CLASSES
from edgenas.tasks.classification.spec import ClassificationSpec
from edgenas.tasks.registry import create_task
from edgenas.workflows.resources import create_host_guard
from edgenas.workflows.settings import ExportSettings

_DEFAULT_CLASS_COUNT = 10


def measure(
    model: PathLike,
    *,
    profile: PathLike = "auto",
    precision: str | None = None,
    image_size: int | str | ImageSize | None = None,
    classes: int | None = None,
    cells: int | None = None,
    channels: int | None = None,
    memory_budget: int | str | None = None,
) -> dict[str, Any]:
    """Return the parameters, multiply-adds and latency of an ONNX file, bundle or genotype file.

    `image_size` replaces a genotype file's input size, or fixes an ONNX file's dynamic one.
    `precision` is for a genotype file, since an ONNX file has its own.
    """
    path, size = _resolve_model_path(Path(model).expanduser()), parse_size(image_size)
    if classes is not None and not 2 <= classes <= MAX_CLASSES:
        raise EdgenasError(f"--classes must be from 2 to {MAX_CLASSES:,}, not {classes}.")
    machine = detect_machine()
    selected_profile = select_profile(profile, machine)
    settings = validate_options(ExportSettings, precision=precision, memory_budget=memory_budget)
    guard = create_host_guard(selected_profile, settings.memory_budget)
    if path.suffix.lower() == ".onnx":
        if (classes, cells, channels) != (None, None, None):
            raise EdgenasError("--classes, --cells and --channels apply to a genotype file only.")
        graph = load_with_fixed_shapes(path, size, guard)
        benchmark_model, params = BenchmarkModel(graph), count_stored_weights(graph)
        model_precision = detect_precision(graph)
        if settings.precision not in (None, model_precision):
            raise EdgenasError(
                f"{path} is {model_precision}, and an ONNX file is timed at its own precision. "
                "`edgenas export --precision` writes another."
            )
    else:
        # An ONNX file needs no torch, which takes seconds to import.
        from edgenas.spaces.registry import read_genotype_file

        architecture = read_genotype_file(path, size, cells, channels, print_warning)
        benchmark_model, params = _convert_classifier(architecture, classes, guard)
        graph = benchmark_model.model
        model_precision = settings.precision or selected_profile.latency.precision
        benchmark_model = benchmark_model._replace(model=convert_precision(graph, model_precision))
    latency_settings = selected_profile.latency.model_copy(update={"precision": model_precision})
    meter = LatencyMeter(create_backend(latency_settings, machine, ProgressReporter()))
    if latency_settings.runtime == "tensorrt":
        print_warning("Building a TensorRT engine, which takes a minute or more.")
    latency = meter.measure(benchmark_model, guard, careful=True)
    try:
        macs = sum(count_macs_by_node(graph).values())
    except UncountableError as error:
        print_warning(f"Multiply-adds are not counted: {error}.")
        macs = None
    return {"params": params, "macs": macs, **summarize_latency(latency, meter.conditions)}


def _resolve_model_path(path: Path) -> Path:
    """Return `path` or, for a bundle, its ONNX file."""
    if (path / MANIFEST_NAME).is_file():
        file_names = [f"{name}.onnx" for name in list_graph_names(BundleReader(path).manifest)]
        if len(file_names) > 1:
            raise EdgenasError(
                f"{path} has {len(file_names)} graphs. Name its {' or its '.join(file_names)}."
            )
        path /= file_names[0]
    if not path.exists():
        raise EdgenasError(f"{path} does not exist.")
    if not path.is_file():
        raise EdgenasError(f"{path} is not an ONNX file, a bundle or a genotype file.")
    return path


def _convert_classifier(
    architecture: Architecture, class_count: int | None, guard: MemoryGuard
) -> tuple[BenchmarkModel, int]:
    """Return the FP32 graph of `architecture` with a classifier's head, and its parameter count."""
    from edgenas.exporting.model_conversion import convert_model

    task = create_task(ClassificationSpec(class_count=class_count or _DEFAULT_CLASS_COUNT))
    network, (graph,) = convert_model(task, task.complete_architecture(architecture), guard)
    return BenchmarkModel(graph.model, network, architecture), network.count_params()
