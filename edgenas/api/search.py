"""`edgenas search`."""

from edgenas.api.results import Run
from edgenas.core.clock import Clock
from edgenas.core.options import PathLike, validate_options
from edgenas.data.named import SAMPLE_NAME
from edgenas.data.sources import resolve_root
from edgenas.execution.cluster.client import resolve_endpoint
from edgenas.tasks import registry
from edgenas.workflows.lifecycle import start_run
from edgenas.workflows.resources import override_profile_precision, resolve_profile
from edgenas.workflows.resume import ResumeOptions, resume_run
from edgenas.workflows.settings import Request, SearchSettings


def search(
    *,
    profile: PathLike = "auto",
    data: PathLike | None = None,
    latency_budget: float | str | None = None,
    time: float | str | None = None,
    algorithm: str | None = None,
    space: str = "auto",
    preset: str | None = None,
    precision: str | None = None,
    memory_budget: int | str | None = None,
    seed: int | None = None,
    out: PathLike | None = None,
    evaluations: int | None = None,
    batch_size: int | None = None,
    epochs: float | None = None,
    final_epochs: float | None = None,
    cells: int | None = None,
    channels: int | None = None,
    max_images: int | None = None,
    cluster: str | None = None,
    tls: PathLike | None = None,
    power_mode: str | None = None,
    resume: bool | PathLike = False,
    quiet: bool = False,
) -> Run:
    """Find and train the most accurate network that meets a latency budget on this device.

    The arguments are the command's options: `latency_budget` is in milliseconds, `time` is
    seconds or text such as "10m", and `memory_budget` is bytes or text such as "2GiB". `resume`
    is a run, or True for the latest. `cluster` is a scheduler's address.
    Raises EdgenasError for any problem that the caller can fix.
    """
    clock = Clock()
    settings = validate_options(
        SearchSettings,
        latency_budget=latency_budget,
        time=time,
        algorithm=algorithm,
        space=space,
        preset=preset,
        precision=precision,
        memory_budget=memory_budget,
        seed=seed,
        evaluations=evaluations,
        batch_size=batch_size,
        epochs=epochs,
        final_epochs=final_epochs,
        cells=cells,
        channels=channels,
        max_images=max_images,
        power_mode=power_mode,
    )
    if resume not in (False, None):
        run = None if isinstance(resume, bool) else resume
        options = ResumeOptions(settings, data, profile, cluster=cluster, tls=tls)
        return Run.from_journal(resume_run(run, out, options, clock, quiet))
    settings = settings.apply_preset()
    settings.require_consistent()
    root, endpoint = resolve_root(data), resolve_endpoint(cluster, tls)
    target_profile = resolve_profile(profile, endpoint, clock, power_mode)
    target_profile = override_profile_precision(target_profile, settings.precision)
    if not (settings.time or settings.epochs or settings.evaluations or settings.preset):
        defaults = target_profile.search
        default_s = defaults.sample_time if root == SAMPLE_NAME else defaults.time
        settings = settings.model_copy(update={"time": default_s})
    request = Request(
        name="search",
        task=registry.DEFAULT_TASK,
        settings=settings,
        profile=target_profile,
        data=root,
        cluster=endpoint,
    )
    return Run.from_journal(start_run(request, out, clock, quiet))
