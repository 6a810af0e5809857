"""Finding a captioner's run, and loading its trained model."""

from pathlib import Path

from edgenas.core.errors import EdgenasError
from edgenas.core.options import PathLike
from edgenas.device.guard import MemoryGuard
from edgenas.runner.bundle import MANIFEST_NAME
from edgenas.runner.predictors.captioner import BaseCaptioner
from edgenas.runs.directory import RunDirectory
from edgenas.runs.journal import Journal
from edgenas.tasks.captioning.spec import CaptioningSpec
from edgenas.tasks.registry import create_task, load_spec
from edgenas.workflows.requests import load_first_request

TASK_NAME = "captioning"


def is_captioner_run(directory: RunDirectory) -> bool:
    return load_first_request(directory).task == TASK_NAME


def find_captioner_run(run: PathLike | None) -> RunDirectory:
    """Open `run`, or else the latest run. Raises EdgenasError unless it is a captioner's."""
    if run is not None and (Path(run).expanduser() / MANIFEST_NAME).exists():
        raise EdgenasError(f"{Path(run)} is a bundle, whose report has its scores. Name its run.")
    directory = RunDirectory.find(run)
    if not is_captioner_run(directory):
        name = f"{directory.path}, the latest run," if run is None else directory.path
        raise EdgenasError(
            f"{name} has the task {load_first_request(directory).task}, not {TASK_NAME}. "
            "`edgenas caption train` creates a captioner's run from it."
        )
    return directory


def load_captioning_spec(journal: Journal, beam: int | None) -> CaptioningSpec:
    """Return the task of a trained captioner, with this `beam` or the default."""
    if journal.state.start is None or journal.state.winner_id is None:
        raise EdgenasError(
            f"{journal.directory.path} has no trained captioner: its training is still running, "
            "or needs `edgenas caption train --resume`."
        )
    spec = load_spec(journal.state.start).configure_export("fp32", 1, beam=beam)
    assert isinstance(spec, CaptioningSpec)
    return spec


def load_captioner(
    journal: Journal, spec: CaptioningSpec, device: str, guard: MemoryGuard
) -> BaseCaptioner:
    """Load the run's winner in PyTorch on `device`."""
    winner = journal.state.get_candidate()
    weights = journal.directory.read_tensors(winner.weights)
    # torch takes seconds to import, so it is imported after the options have been accepted.
    from edgenas.exporting.torch_predictor import create_torch_predictor

    task = create_task(spec)
    model = task.load_model(winner.architecture, guard, weights)
    captioner = create_torch_predictor(task, model, [], device, guard)
    assert isinstance(captioner, BaseCaptioner)
    return captioner
