"""`edgenas export`."""

from pathlib import Path

from edgenas.api.results import Bundle
from edgenas.core.options import PathLike, validate_options
from edgenas.execution.cluster.client import resolve_endpoint
from edgenas.report.console import ConsoleProgress
from edgenas.runs.directory import RunDirectory
from edgenas.runs.journal import Journal
from edgenas.workflows.export import create_export_job, run_export
from edgenas.workflows.requests import load_request
from edgenas.workflows.settings import ExportSettings


def export(
    run: PathLike | None = None,
    *,
    trt: bool = False,
    precision: str | None = None,
    softmax: bool = False,
    max_batch: int | None = None,
    beam: int | None = None,
    candidate: int | None = None,
    latency_budget: float | str | None = None,
    allow_accuracy_drop: bool = False,
    out: PathLike | None = None,
    data: PathLike | None = None,
    memory_budget: int | str | None = None,
    cluster: str | None = None,
    tls: PathLike | None = None,
    quiet: bool = False,
) -> Bundle:
    """Write a checked bundle of a run's winner, or of another of its candidates.

    With `trt`, the bundle holds a TensorRT engine. If TensorRT is missing, the bundle is written
    without one, and the error gives the command that builds it. `run` defaults to the latest, and
    `out` to a directory inside it. `data` is only for a run whose images have moved. The precision
    and both budgets default to the run's. So does the `cluster` whose target creates the bundle;
    "none" is this machine. `softmax` is for a classifier, and `beam` for a captioner.
    """
    settings = validate_options(
        ExportSettings,
        precision=precision,
        max_batch=max_batch,
        latency_budget=latency_budget,
        allow_accuracy_drop=allow_accuracy_drop,
        memory_budget=memory_budget,
    )
    directory = RunDirectory.find(run)
    with directory.lock(), ConsoleProgress(quiet=quiet) as progress:
        journal = Journal(directory)
        request = load_request(journal, settings.memory_budget, data)
        candidate_id = journal.state.get_candidate(candidate).id
        task_options = {"softmax": softmax or None, "beam": beam}
        job = create_export_job(journal, request, candidate_id, settings, task_options, trt)
        name = "bundle" if candidate_id == journal.state.winner_id else f"bundle-{candidate_id}"
        path = directory.path / name if out is None else Path(out).expanduser()
        endpoint = resolve_endpoint(cluster, tls, request.cluster)
        return Bundle(path, run_export(job, journal, request, path, endpoint, progress), job.spec)
