"""Exporting a run's candidate: creating its bundle here or on a cluster, and recording it."""

import shlex
from pathlib import Path

from edgenas.core.clock import Clock
from edgenas.core.files import encode_json
from edgenas.core.progress import ProgressReporter
from edgenas.core.records import JsonObject
from edgenas.device.detection import detect_machine
from edgenas.device.guard import MemoryGuard
from edgenas.device.profiles import LatencySettings
from edgenas.execution.cluster.client import connect_to_cluster
from edgenas.execution.cluster.roles import TargetSelector
from edgenas.execution.cluster.transport.endpoint import Endpoint
from edgenas.exporting.bundle import SCRIPT_NAME, require_replaceable, write_bundle
from edgenas.exporting.job import ExportJob, ExportResult
from edgenas.measurement.backend import Backend
from edgenas.measurement.factory import create_backend
from edgenas.report.render import render_markdown
from edgenas.report.sections import build_bundle_sections
from edgenas.report.summary import summarize_run
from edgenas.runner.errors import TensorRTUnavailableError
from edgenas.runner.tensorrt.stored_engine import has_engine
from edgenas.runs.events import ExportEvent
from edgenas.runs.journal import Journal
from edgenas.tasks.registry import create_reporter, load_spec
from edgenas.workflows.dataset_setup import load_dataset
from edgenas.workflows.reporting import write_run_page
from edgenas.workflows.resources import create_host_guard
from edgenas.workflows.settings import ExportSettings, Request


def create_export_job(
    journal: Journal,
    request: Request,
    candidate_id: int,
    settings: ExportSettings,
    task_options: JsonObject,
    use_tensorrt: bool,
) -> ExportJob:
    """The precision and the latency budget default to the run's."""
    directory, start = journal.directory, journal.state.start
    assert start is not None, "a run with a candidate has started"
    candidate = journal.state.get_candidate(candidate_id)
    precision = settings.precision or request.profile.latency.precision
    runtime = "tensorrt" if use_tensorrt else "onnxruntime"
    spec = load_spec(start).configure_export(precision, settings.max_batch, **task_options)
    return ExportJob(
        run_id=directory.run_id,
        candidate=candidate,
        spec=spec,
        dataset=load_dataset(directory, spec, request.data, "--data"),
        weights=directory.read_tensors(candidate.weights),
        latency=request.profile.latency.model_copy(
            update={"precision": precision, "runtime": runtime}
        ),
        max_batch=settings.max_batch,
        latency_budget_ms=settings.latency_budget or start.latency_budget_ms,
        allow_accuracy_drop=settings.allow_accuracy_drop,
        run_conditions=start.conditions,
        run_reference_ms=start.reference_ms,
    )


def run_export(
    job: ExportJob,
    journal: Journal,
    request: Request,
    bundle_path: Path,
    cluster: Endpoint | None,
    progress: ProgressReporter,
) -> JsonObject:
    """Write the bundle, record it in the run, and return its report. The caller holds the lock.

    If TensorRT is needed and missing, the bundle is written without an engine, and then
    TensorRTUnavailableError is raised.
    """
    require_replaceable(bundle_path, job.run_id)
    guard = create_host_guard(request.profile, request.settings.memory_budget)
    # No worker is the target of a run that was made without the cluster, so any worker will do.
    selector = TargetSelector(conditions=job.run_conditions if request.cluster else None)
    tensorrt_error = None
    with connect_to_cluster(cluster, selector, Clock(), progress) as dispatcher:
        if dispatcher is None:
            backend, tensorrt_error = _create_local_backend(job.latency, bundle_path, progress)
            files, report = _export_locally(job, backend, guard, progress)
        else:
            from edgenas.execution.cluster.remote_export import export_bundle_remotely

            files, report = export_bundle_remotely(job, dispatcher, guard, progress)
    budget_ms, search_runtime = job.latency_budget_ms, request.profile.latency.runtime
    meets_budget = None
    # A budget that was set for a GPU does not apply to ONNX Runtime on the CPU.
    if budget_ms and report["runtime"] in ("tensorrt", search_runtime):
        meets_budget = report["latency_ms"]["p50"] <= budget_ms
    report |= {"latency_budget_ms": budget_ms, "meets_budget": meets_budget}
    report |= summarize_run(journal.state)
    files["report.json"] = encode_json(report)
    files["report.md"] = render_markdown(build_bundle_sections(report, job.spec)).encode()

    is_cpu_export = job.latency.runtime != "tensorrt"
    if is_cpu_export and has_engine(bundle_path):
        progress.show_warning("The bundle that this replaces had an engine, which is removed.")
    write_bundle(bundle_path, files, job.spec.optional_bundle_files)
    journal.directory.log.append(ExportEvent(id=job.candidate.id, report=report))
    write_run_page(journal.directory)
    for warning in _list_warnings(job, request, report):
        progress.show_warning(warning)
    if is_cpu_export and search_runtime != "onnxruntime":
        progress.show_warning(
            "This bundle runs, and was timed, on the CPU. For an engine, add --trt."
        )
    if tensorrt_error:
        script = shlex.quote(str(bundle_path / SCRIPT_NAME))
        raise TensorRTUnavailableError(
            f"{tensorrt_error} The bundle is written, but has no engine. Copy it to the board, and "
            f"build one there with: python3 {script} --build"
        )
    return report


def _export_locally(
    job: ExportJob, backend: Backend, guard: MemoryGuard, progress: ProgressReporter
) -> ExportResult:
    # torch takes seconds to import, so it is imported after the options have been accepted.
    from edgenas.exporting.exporter import export_bundle

    return export_bundle(job, backend, guard, progress)


def _create_local_backend(
    settings: LatencySettings, bundle_path: Path, progress: ProgressReporter
) -> tuple[Backend, TensorRTUnavailableError | None]:
    """Without TensorRT, return ONNX Runtime and the error to raise after the bundle is written."""
    machine = detect_machine()
    try:
        return create_backend(settings, machine, progress), None
    except TensorRTUnavailableError as error:
        if has_engine(bundle_path):
            raise TensorRTUnavailableError(
                f"{error} {bundle_path} holds an engine, so it is left as it is. For a bundle "
                "without one, choose another --out."
            ) from error
        cpu_settings = settings.model_copy(update={"runtime": "onnxruntime"})
        return create_backend(cpu_settings, machine, progress), error


def _list_warnings(job: ExportJob, request: Request, report: JsonObject) -> list[str]:
    warnings, candidate, run_conditions = [], job.candidate, job.run_conditions
    if not candidate.final:
        warnings.append(
            f"Candidate {candidate.id} has had only the search's short training. For its full "
            f"{job.spec.primary_metric.label}, first run "
            f"`edgenas train --candidate {candidate.id}`."
        )
    warnings += create_reporter(job.spec).list_export_warnings(report)
    if report["meets_budget"] is False:
        warnings.append(
            f"The exported model takes {report['latency_ms']['p50']:.3g} ms, which is over the "
            f"budget of {job.latency_budget_ms:g} ms."
        )
    was_timed_here = request.measures_latency and run_conditions.device == report["device"]
    if was_timed_here and run_conditions.power_mode != report["power_mode"]:
        warnings.append(
            f"The run was timed in the power mode {run_conditions.power_mode}, and this export "
            f"in {report['power_mode']}, so their latencies cannot be compared."
        )
    return warnings
