"""`edgenas caption train`."""

from pathlib import Path
from typing import NamedTuple

from pydantic import Field

from edgenas.api.captioning.runs import TASK_NAME, find_captioner_run, is_captioner_run
from edgenas.api.results import Run, open_run
from edgenas.core.clock import Clock
from edgenas.core.errors import EdgenasError
from edgenas.core.options import PathLike, parse_size, validate_options
from edgenas.core.progress import print_warning
from edgenas.core.records import Architecture, ImageSize, Record
from edgenas.execution.cluster.client import resolve_endpoint
from edgenas.runs.directory import HEADER_NAME, RunDirectory
from edgenas.spaces.pretrained.names import is_pretrained_space, parse_backbone_names
from edgenas.tasks.captioning.source import (
    get_default_image_directory,
    resolve_captions_path,
    resolve_image_directory,
)
from edgenas.workflows.lifecycle import start_run
from edgenas.workflows.requests import load_first_request
from edgenas.workflows.resources import resolve_profile
from edgenas.workflows.resume import ResumeOptions, require_unchanged, resume_run
from edgenas.workflows.settings import Request, TrainSettings

_BACKBONE_INPUT_SIZE = 224, 224
_ENCODER_KINDS = (
    "a run, a genotype file, or a pretrained network such as timm:mobilenetv3_large_100"
)


class _CaptioningOptions(Record):
    captions: str | None = None
    fine_tune: bool = False
    decoder_size: int | None = Field(None, ge=8, le=2048)
    max_images: int | None = Field(None, ge=2, exclude=True)


class _Encoder(NamedTuple):
    architecture: Architecture
    weights: tuple[str, str] | None
    """The run that trained it, and the file in that run."""


def train_captioner(
    encoder: PathLike | None = None,
    *,
    data: PathLike | None = None,
    images: PathLike | None = None,
    candidate: int | None = None,
    fine_tune: bool = False,
    image_size: int | str | ImageSize | None = None,
    cells: int | None = None,
    channels: int | None = None,
    decoder_size: int | None = None,
    epochs: float | None = None,
    time: float | str | None = None,
    latency_budget: float | str | None = None,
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
    """Train a captioner in a new run, on the file of captions `data`.

    `encoder` is a run, a genotype file or "timm:NAME". It stays frozen without `fine_tune`.
    `images` is the images' directory, by default that of `data`. A captioner that exceeds
    `latency_budget`, in milliseconds for a caption, is refused before it is trained. With `resume`,
    the run `out`, or else `encoder`, or else the latest, continues.
    """
    clock = Clock()
    settings = validate_options(
        TrainSettings,
        epochs=epochs,
        time=time,
        latency_budget=latency_budget,
        memory_budget=memory_budget,
        batch_size=batch_size,
        max_images=max_images,
        seed=seed,
    )
    options = validate_options(
        _CaptioningOptions,
        captions=None if data is None else resolve_captions_path(data),
        fine_tune=fine_tune,
        decoder_size=decoder_size,
        max_images=max_images,
    )
    root = None if images is None else resolve_image_directory(images)
    sizes = parse_size(image_size), cells, channels
    if resume:
        # With --data, this may be the original command line, whose argument is the encoder.
        if out is None and encoder is not None and (data is None or _is_captioner_run(encoder)):
            out, encoder = encoder, None
        if encoder is None and any(value is not None for value in (candidate, *sizes)):
            raise EdgenasError("The encoder cannot change on a resume. Omit its options.")
        directory = find_captioner_run(out)
        stored = load_first_request(directory).task_fields
        require_unchanged("--data", stored["captions"], options.captions)
        require_unchanged("--fine-tune", stored["fine_tune"], fine_tune or None)
        require_unchanged("--decoder-size", stored["decoder_size"], decoder_size)
        resume_options = ResumeOptions(settings, root, profile, cluster=cluster, tls=tls)
        if encoder is not None:
            architecture = _resolve_encoder(encoder, candidate, fine_tune, *sizes).architecture
            resume_options = resume_options._replace(architecture=architecture)
        return Run.from_journal(resume_run(directory.path, None, resume_options, clock, quiet))
    if encoder is None:
        raise EdgenasError(f"Name the encoder: {_ENCODER_KINDS}.")
    if options.captions is None:
        raise EdgenasError(
            "--data is required: a Flickr-style text file, a CSV file or COCO's JSON."
        )
    endpoint = resolve_endpoint(cluster, tls)
    target_profile = resolve_profile(profile or "auto", endpoint, clock)
    architecture, weights = _resolve_encoder(encoder, candidate, fine_tune, *sizes)
    request = Request(
        name="train",
        task=TASK_NAME,
        settings=settings,
        profile=target_profile,
        data=root or get_default_image_directory(options.captions),
        architecture=architecture,
        encoder=weights,
        cluster=endpoint,
        **options.model_dump(),
    )
    return Run.from_journal(start_run(request, out, clock, quiet))


def _is_captioner_run(source: PathLike) -> bool:
    path = Path(source).expanduser()
    return (path / HEADER_NAME).is_file() and is_captioner_run(RunDirectory(path))


def _resolve_encoder(
    source: PathLike,
    candidate_id: int | None,
    fine_tune: bool,
    size: ImageSize | None,
    cells: int | None,
    channels: int | None,
) -> _Encoder:
    path = Path(source).expanduser()
    if not path.exists() and not is_pretrained_space(str(source)):
        raise EdgenasError(f"{path} does not exist. An encoder is {_ENCODER_KINDS}.")
    if candidate_id is not None and not path.is_dir():
        raise EdgenasError(f"Only a run has candidates, and {source} is not one.")
    if (cells, channels) != (None, None) and not path.is_file():
        raise EdgenasError(f"--cells and --channels size a genotype file, and {source} is not one.")
    # torch takes seconds to import, so it is imported after the options have been accepted.
    from edgenas.spaces.registry import parse_architecture, read_genotype_file

    weights = None
    if path.is_dir():
        candidate = open_run(path).state.get_candidate(candidate_id)
        architecture, weights = candidate.architecture, (str(path.resolve()), candidate.weights)
    elif path.is_file():
        architecture = read_genotype_file(path, size, cells, channels, print_warning)
        if not (fine_tune or "backbone" in architecture):
            raise EdgenasError(
                f"{path} has no weights, so there is nothing to freeze. Pass --fine-tune to train "
                "it with the decoder, or name a run that has trained it."
            )
    else:
        from edgenas.spaces.pretrained.backbones import plan_backbone

        backbone, *other_backbones = parse_backbone_names(str(source))
        if other_backbones:
            raise EdgenasError(f"An encoder is {_ENCODER_KINDS}, and {source!r} names several.")
        architecture = plan_backbone(backbone).model_dump() | {"input_size": _BACKBONE_INPUT_SIZE}
    spec = parse_architecture(architecture | ({"input_size": size} if size else {}))
    return _Encoder(spec.as_backbone().model_dump(mode="json"), weights)
