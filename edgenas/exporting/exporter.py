"""Creating a bundle for any task: convert, quantize, build, verify and benchmark."""

import tempfile
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import onnx

from edgenas.core.errors import EdgenasError
from edgenas.core.files import encode_json
from edgenas.core.progress import ProgressReporter
from edgenas.core.records import JsonObject, Latency
from edgenas.core.summary import get_candidate_status, get_percentiles, summarize_latency
from edgenas.data.decoding import decode_all
from edgenas.data.splits import Split
from edgenas.device.guard import MemoryGuard
from edgenas.exporting.bundle import (
    BundleMetadata,
    create_predictor_files,
    create_runner_files,
    write_bundle,
)
from edgenas.exporting.job import ExportJob, ExportResult
from edgenas.exporting.model_conversion import ConvertedGraph, convert_model
from edgenas.exporting.results import LazyExportResults
from edgenas.exporting.torch_predictor import create_torch_predictor
from edgenas.exporting.verification import ReferenceOutputs
from edgenas.measurement.backend import Backend, BenchmarkModel
from edgenas.measurement.backends.onnxruntime import OnnxRuntimeBackend
from edgenas.measurement.backends.tensorrt import FRAME_SIZE, FRAMES_PER_S, TensorRTBackend
from edgenas.measurement.meter import LatencyMeter
from edgenas.onnx_graph.analysis import estimate_runtime_bytes
from edgenas.onnx_graph.interface import apply_interface
from edgenas.onnx_graph.precision import convert_precision
from edgenas.onnx_graph.quantization.calibration import CALIBRATION_IMAGE_COUNT, quantize_int8
from edgenas.runner.bundle import GraphRunner, InMemoryBundle, create_onnx_runner
from edgenas.runner.images import create_transform
from edgenas.runner.predictors import load_predictor
from edgenas.runner.predictors.base import Predictor
from edgenas.runner.self_check import CHECK_NAME
from edgenas.runner.tensorrt.stored_engine import create_engine_files
from edgenas.tasks.evaluation import SAMPLE_IMAGE_COUNT
from edgenas.tasks.registry import create_task

# A smaller model runs fastest on one thread.
_MIN_MULTITHREADED_MACS = 20e6
# PyTorch, the FP32 graphs and the exported graphs are loaded at once.
_LOADED_COPIES = 3


def export_bundle(
    job: ExportJob, backend: Backend, guard: MemoryGuard, progress: ProgressReporter
) -> ExportResult:
    """Return the bundle's files and report. Raises EdgenasError unless every check passes."""
    progress.start_stage(f"Exporting candidate {job.candidate.id}")
    reference_ms = job.run_reference_ms if backend.conditions == job.run_conditions else None
    result = BundleExporter(job, LatencyMeter(backend, reference_ms), guard, progress).export()
    return result._replace(
        report=result.report | {"export_memory": guard.get_memory_usage().model_dump()}
    )


class BundleExporter:
    def __init__(
        self, job: ExportJob, meter: LatencyMeter, guard: MemoryGuard, progress: ProgressReporter
    ) -> None:
        """Convert the candidate to the bundle's precision, and create the files that run it."""
        self._job, self._meter, self._guard, self._progress = job, meter, guard, progress
        self._precision = job.latency.precision
        task, classes = create_task(job.spec), job.dataset.classes
        self._converted = convert_model(task, job.candidate.architecture, guard, job.weights)
        model, graphs = self._converted
        runtime_bytes = sum(estimate_runtime_bytes(graph.model) for graph in graphs)
        guard.require_memory(_LOADED_COPIES * runtime_bytes, "Checking the model against PyTorch")
        threads = 0 if graphs[0].count_macs() > _MIN_MULTITHREADED_MACS else 1

        self._graphs = [self._convert_precision(graph, threads) for graph in graphs]
        self._models = _serialize_graphs(self._graphs, job.max_batch)
        fp32_runners = {
            name: create_onnx_runner(content, threads)
            for name, content in _serialize_graphs(graphs, job.max_batch).items()
        }
        self._assets = task.create_bundle_assets(model, classes, self._precision, job.max_batch)
        metadata = BundleMetadata(
            spec=job.spec,
            input_size=model.input_size,
            calls_per_image={graph.spec.name: graph.spec.calls_per_image for graph in graphs},
            run_id=job.run_id,
            precision=self._precision,
            threads=meter.conditions.threads,
            max_batch=job.max_batch,
            latency_budget_ms=job.latency_budget_ms,
        )
        files = create_predictor_files(metadata, self._assets)
        self._fp32 = load_predictor(InMemoryBundle(files, fp32_runners))
        self._pytorch = create_torch_predictor(task, model, classes, "cpu", guard)
        if len(graphs) > 1:
            metadata = metadata._replace(calls_per_image=self._count_calls(files, fp32_runners))
        self._calls_per_image = dict(metadata.calls_per_image)
        self._files = {
            **create_predictor_files(metadata, self._assets),
            **create_runner_files(),
            **{f"{name}.onnx": content for name, content in self._models.items()},
        }

    def export(self) -> ExportResult:
        """Verify and benchmark the bundle in a temporary directory."""
        backend = self._meter.backend
        with tempfile.TemporaryDirectory() as temporary:
            directory = Path(temporary)
            write_bundle(directory, self._files)
            onnx_predictor = load_predictor(directory, "onnxruntime")
            if isinstance(backend, TensorRTBackend):
                report = self._export_engines(backend, onnx_predictor, directory)
            else:
                assert isinstance(backend, OnnxRuntimeBackend)
                report = self._export_onnx(backend, onnx_predictor, directory)
        return ExportResult(self._files, self._summarize_model() | report)

    def _export_onnx(
        self, backend: OnnxRuntimeBackend, predictor: Predictor, directory: Path
    ) -> JsonObject:
        latencies = {
            # Timing in ONNX Runtime needs static shapes.
            graph.spec.name: self._meter.measure(
                BenchmarkModel(_apply_interface(graph, 1)), self._guard, careful=True
            )
            for graph in self._graphs
        }
        report, sample = self._verify(predictor, predictor)
        latency, *other_latencies = latencies.values()
        if other_latencies:
            self._progress.start_stage("Timing whole predictions")
            latency = backend.time_predictions(
                lambda: load_predictor(directory, "onnxruntime"), sample, self._meter.reference_ms
            )
        return report | self._summarize_latencies(latency, latencies) | {"paced": None}

    def _export_engines(
        self, backend: TensorRTBackend, onnx_predictor: Predictor, directory: Path
    ) -> JsonObject:
        job, plans, latencies = self._job, dict[str, bytes](), dict[str, Latency]()

        def add_engine_files(latency_ms: float) -> None:
            self._require_within_budget(latency_ms)
            self._files |= create_engine_files(
                self._models, plans, backend.platform, latency_ms, job.latency_budget_ms
            )

        with ExitStack() as engine_process:
            for graph in self._graphs:
                engine_process.close()  # only the last graph's process stays, to run the bundle
                name, model = graph.spec.name, _apply_interface(graph, job.max_batch)
                self._progress.start_stage(f"Building the TensorRT engine for {name}.onnx")
                engine = engine_process.enter_context(
                    backend.build_engine(model, self._guard, careful=True, max_batch=job.max_batch)
                )
                self._progress.start_stage(f"Timing {name}.engine")
                plans[name], latencies[name] = engine.plan, engine.measure_latency()
            add_engine_files(
                sum(calls * latencies[name].p50 for name, calls in self._calls_per_image.items())
            )
            write_bundle(directory, self._files)
            predictor = engine.open_bundle(directory)
            report, sample = self._verify(predictor, onnx_predictor)
            write_bundle(directory, self._files)  # which now include check.json
            predictor.run_self_check(directory)
            latency, *other_latencies = latencies.values()
            if other_latencies:
                self._progress.start_stage("Timing whole predictions")
                latency = predictor.time_predictions(sample)
                add_engine_files(latency.p50)
            self._progress.start_stage(f"Timing the bundle at {FRAMES_PER_S} frames a second")
            paced = predictor.time_paced()
        report["paced"] = {
            "frames_per_s": FRAMES_PER_S,
            "frame_size": list(FRAME_SIZE),
            "latency_ms": get_percentiles(paced),
            "board": paced.model_dump()["board"],
        }
        return report | self._summarize_latencies(latency, latencies)

    def _verify(
        self, exported: Predictor, onnx_predictor: Predictor
    ) -> tuple[JsonObject, np.ndarray]:
        """Check outputs and metric, and add check.json. Returns report fields and test images."""
        job, precision = self._job, self._precision
        predictors = {"pytorch": self._pytorch, "fp32": self._fp32} | {precision: exported}
        results = LazyExportResults(
            job, predictors, self._calls_per_image, self._guard, self._progress
        )
        report = job.spec.summarize_export(results)
        results.evaluate("test", precision)
        sample, test_count = results.samples["test"], results.image_counts["test"]

        has_softmax = any(graph.spec.append_softmax for graph in self._graphs)
        reference = ReferenceOutputs(self._pytorch, sample, has_softmax)
        reference.require_close(self._fp32, "The exported model", "fp32")
        if precision == "fp16":  # INT8's difference has no bound, so only its metric is checked
            reference.require_close(onnx_predictor, "The FP16 model", precision)
        difference = rounding_error = reference.compute_difference(onnx_predictor)
        if exported is not onnx_predictor:
            difference = reference.require_close(exported, "The engine", precision, rounding_error)
        results.require_no_regression()
        self_check = reference.create_self_check(onnx_predictor, precision, rounding_error)
        self._files[CHECK_NAME] = encode_json(self_check)
        output_check = {"images": len(sample), "largest_difference": difference}
        return report | {
            "test_images": test_count,
            "test_images_unreadable": len(job.dataset.test.paths) - test_count,
            "pytorch_check": report.get("pytorch_check", {}) | output_check,
        }, sample

    def _require_within_budget(self, latency_ms: float) -> None:
        budget_ms, power_mode = self._job.latency_budget_ms, self._meter.conditions.power_mode
        if budget_ms and latency_ms > budget_ms:
            mode = f" in {power_mode}" if power_mode else ""
            raise EdgenasError(
                f"The engine takes {latency_ms:.3g} ms{mode}, over the budget of {budget_ms:g} ms, "
                "so no bundle was written. Export with the search's power mode, precision and "
                "batch, choose a faster --candidate, or pass a larger --latency-budget."
            )

    def _convert_precision(self, graph: ConvertedGraph, threads: int) -> ConvertedGraph:
        if self._precision != "int8":
            return graph._replace(model=convert_precision(graph.model, self._precision))
        self._progress.start_stage("Calibrating INT8 on training images")
        pixels = self._decode_images(self._job.dataset.train, CALIBRATION_IMAGE_COUNT)
        return graph._replace(model=quantize_int8(graph.model, pixels, threads))

    def _decode_images(self, split: Split, max_count: int) -> list[np.ndarray]:
        job, size = self._job, self._converted.model.input_size
        paths = split.subsample(max_count).paths
        self._guard.require_memory(
            3 * len(paths) * size[0] * size[1], f"Holding {len(paths)} images"
        )
        chunks = decode_all(
            job.dataset.root, paths, [size], self._guard, None, job.spec.resize_mode
        )
        return [image for chunk in chunks for image in chunk.pixels[0]]

    def _count_calls(
        self, files: dict[str, bytes], runners: dict[str, GraphRunner]
    ) -> dict[str, float]:
        """Return the mean number of calls of each graph for one test image."""
        counts = Counter[str]()

        def wrap_runner(name: str) -> GraphRunner:
            def run_graph(inputs: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
                counts[name] += 1
                return runners[name](inputs)

            return run_graph

        predictor = load_predictor(InMemoryBundle(files, {n: wrap_runner(n) for n in runners}))
        counts.clear()  # a predictor may run its graphs while it loads
        size = predictor.input_size
        transforms = [create_transform(size, size, predictor.resize_mode)]
        images = self._decode_images(self._job.dataset.test, SAMPLE_IMAGE_COUNT)
        for image in images:
            predictor.predict_batch(image[None], transforms)
        return {name: counts[name] / max(len(images), 1) for name in runners}

    def _summarize_model(self) -> JsonObject:
        job, model = self._job, self._converted.model
        stages = self._converted.summarize_stages(self._calls_per_image)
        return {
            "task": job.spec.name,
            "candidate": job.candidate.id,
            "network": job.candidate.summary,
            "status": get_candidate_status(job.candidate),
            "epochs": job.candidate.score.epochs,
            "input_shape": [1, 3, *model.input_size],
            "max_batch": job.max_batch,
            "params": model.count_params(),
            "macs": sum(stage.macs for stage in stages),
            "macs_by_stage": {stage.name: stage.macs for stage in stages},
            **{key: self._assets.manifest[key] for key in job.spec.reported_manifest_keys},
        }

    def _summarize_latencies(self, latency: Latency, by_graph: dict[str, Latency]) -> JsonObject:
        graphs = {
            graph.spec.name: {
                "params": graph.spec.parameter_count,
                "macs": graph.count_macs(),
                "latency_ms": get_percentiles(by_graph[graph.spec.name]),
                "gpu": by_graph[graph.spec.name].model_dump()["gpu"],
            }
            for graph in self._converted.graphs
        }
        return summarize_latency(latency, self._meter.conditions) | {"graphs": graphs}


def _apply_interface(graph: ConvertedGraph, max_batch: int) -> onnx.ModelProto:
    return apply_interface(graph.model, softmax=graph.spec.append_softmax, max_batch=max_batch)


def _serialize_graphs(graphs: list[ConvertedGraph], max_batch: int) -> dict[str, bytes]:
    return {
        graph.spec.name: _apply_interface(graph, max_batch).SerializeToString() for graph in graphs
    }
