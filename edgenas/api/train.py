"""`edgenas train`."""

from pathlib import Path

from edgenas.api.results import Run
from edgenas.core.clock import Clock
from edgenas.core.errors import EdgenasError
from edgenas.core.options import PathLike, format_option, parse_size, validate_options
from edgenas.core.progress import print_warning
from edgenas.core.records import Architecture, ImageSize
from edgenas.data.sources import resolve_root
from edgenas.execution.cluster.client import resolve_endpoint
from edgenas.runs.directory import RunDirectory
from edgenas.runs.journal import Journal
from edgenas.tasks import registry
from edgenas.workflows.lifecycle import execute_request, start_run
from edgenas.workflows.presets import PRESETS
from edgenas.workflows.requests import load_request
from edgenas.workflows.resources import resolve_profile
from edgenas.workflows.resume import ResumeOptions, resume_run
from edgenas.workflows.settings import Request, TrainSettings


def train(
    source: PathLike | None = None,
    *,
    candidate: int | None = None,
    preset: str | None = None,
    epochs: float | None = None,
    time: float | str | None = None,
    cells: int | None = None,
    channels: int | None = None,
    image_size: int | str | ImageSize | None = None,
    data: PathLike | None = None,
    profile: PathLike | None = None,
    memory_budget: int | str | None = None,
    batch_size: int | None = None,
    max_images: int | None = None,
    seed: int | None = None,
    out: PathLike | None = None,
    cluster: str | None = None,
    tls: PathLike | None = None,
    resume: bool = False,
    quiet: bool = False,
) -> Run:
    """Train a run's candidate further, or a genotype file's network in a new run.

    `source` defaults to the latest run and `candidate` to its winner. The training lasts for
    `epochs` or `time`, whichever ends first, or for the task's default if neither is given. With
    `resume`, the run's last command continues instead. `cells`, `channels` and `image_size` size a
    genotype file's network, and a `preset` gives it a paper's recipe.
    """
    clock = Clock()
    settings = validate_options(
        TrainSettings,
        preset=preset,
        epochs=epochs,
        time=time,
        memory_budget=memory_budget,
        batch_size=batch_size,
        max_images=max_images,
        seed=seed,
    )
    options = ResumeOptions(settings, data, profile, candidate, cluster=cluster, tls=tls)
    if source is None or not (path := Path(source).expanduser()).is_file():
        _reject_options("a run", image_size=image_size, cells=cells, channels=channels)
        if resume:
            return Run.from_journal(resume_run(source, out, options, clock, quiet))
        _reject_options("a run", preset=preset, out=out, max_images=max_images)
        return _train_candidate(RunDirectory.find(source), options, clock, quiet)

    _reject_options("a genotype file", candidate=candidate)
    if preset is not None and epochs is None:
        settings = settings.model_copy(update={"epochs": PRESETS[preset].final_epochs})
    root, endpoint = resolve_root(data), resolve_endpoint(cluster, tls)
    target_profile = resolve_profile(profile or "auto", endpoint, clock)
    architecture = _read_architecture(path, parse_size(image_size), cells, channels, preset)
    if resume:
        options = options._replace(settings=settings, architecture=architecture)
        return Run.from_journal(resume_run(None, out, options, clock, quiet))
    request = Request(
        name="train",
        task=registry.DEFAULT_TASK,
        settings=settings,
        profile=target_profile,
        data=root,
        architecture=architecture,
        cluster=endpoint,
    )
    return Run.from_journal(start_run(request, out, clock, quiet))


def _reject_options(source_kind: str, **options: object) -> None:
    other_kind = "a genotype file" if source_kind == "a run" else "a run"
    for name, value in options.items():
        if value is not None:
            raise EdgenasError(
                f"{format_option(name)} applies to training {other_kind}, not {source_kind}."
            )


def _read_architecture(
    path: Path, size: ImageSize | None, cells: int | None, channels: int | None, preset: str | None
) -> Architecture:
    # torch takes seconds to import, so it is imported after the options have been accepted.
    from edgenas.spaces.registry import read_genotype_file

    architecture = read_genotype_file(path, size, cells, channels, print_warning)
    if preset is None:
        return architecture
    if "backbone" in architecture:
        raise EdgenasError(f"--preset trains from scratch, and {path} is a pretrained network.")
    if "drop_path" in architecture and "drop_path" in PRESETS[preset].network:
        architecture["drop_path"] = PRESETS[preset].network["drop_path"]
    return architecture


def _train_candidate(
    directory: RunDirectory, options: ResumeOptions, clock: Clock, quiet: bool
) -> Run:
    """Add a command to the run. It inherits the run's task, data, memory budget and profile."""
    profile = options.profile
    if profile and options.cluster not in (None, "none"):
        raise EdgenasError("On a cluster, each worker trains with its own --profile.")
    with directory.lock():
        journal = Journal(directory, command=None)
        first = load_request(Journal(directory), options.settings.memory_budget, options.data)
        memory_budget = first.settings.memory_budget
        request = Request(
            name="train",
            task=first.task,
            settings=options.settings.model_copy(update={"memory_budget": memory_budget}),
            profile=resolve_profile(profile, None, clock) if profile else first.profile,
            data=first.data,
            candidate=journal.state.get_candidate(options.candidate).id,
            cluster=resolve_endpoint(
                options.cluster, options.tls, None if profile else first.cluster
            ),
            **first.task_fields,
        )
        execute_request(request, journal, clock, quiet)
    return Run.from_journal(journal)
