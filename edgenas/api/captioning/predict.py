"""`edgenas caption predict`."""

from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from edgenas.core.errors import EdgenasError
from edgenas.runner.bundle import MANIFEST_NAME
from edgenas.runner.cli import list_image_paths, predict_files, suggest_cpu_fallback
from edgenas.runner.images import decode_image
from edgenas.runner.predictors.captioner import (
    BaseCaptioner,
    Caption,
    Captioner,
    validate_beam_width,
)
from edgenas.tasks.captioning.attention_svg import render_attention_svg


def caption(
    model: str | Path,
    *images: str | Path,
    beam: int | None = None,
    attention: str | Path | None = None,
    runtime: str | None = None,
    latency_budget: float | None = None,
) -> Iterator[dict[str, Any]]:
    """Caption image files and directories with a bundle, or with a run on the CPU.

    Each result has a `path`, a `caption` and a `score`. With a directory as `attention`, an SVG
    file of each word's attention is written there, and the result's `attention` is its path.
    `latency_budget`, in milliseconds for a caption, replaces the budget of a bundle's engines.
    """
    paths = list_image_paths(images)
    if (Path(model).expanduser() / MANIFEST_NAME).exists():
        with suggest_cpu_fallback(runtime):
            captioner: BaseCaptioner = Captioner(model, runtime, beam, latency_budget)
    elif runtime is not None or latency_budget is not None:
        option = "--latency-budget" if runtime is None else "--runtime"
        raise EdgenasError(f"{option} applies to a bundle, and {Path(model)} is not one.")
    else:
        captioner = _load_from_run(model, None if beam is None else validate_beam_width(beam))
    attention_directory = None if attention is None else Path(attention).expanduser()
    if attention_directory is not None:
        if attention_directory.is_file():
            raise EdgenasError(
                f"--attention names a directory, and {attention_directory} is a file."
            )
        attention_directory.mkdir(parents=True, exist_ok=True)
    return _create_results(predict_files(captioner, paths), attention_directory)


def _load_from_run(run: str | Path, beam: int | None) -> BaseCaptioner:
    # A bundle needs none of these modules, and starts sooner without them.
    from edgenas.api.captioning import runs
    from edgenas.device.profiles import load_profile
    from edgenas.runs.journal import Journal
    from edgenas.workflows.resources import create_host_guard

    journal = Journal(runs.find_captioner_run(run))
    spec = runs.load_captioning_spec(journal, beam)
    return runs.load_captioner(journal, spec, "cpu", create_host_guard(load_profile("cpu"), None))


def _create_results(
    captions: Iterable[tuple[str, Caption]], attention_directory: Path | None
) -> Iterator[dict[str, Any]]:
    stem_counts = Counter[str]()  # images in different directories may share a name
    for path, image_caption in captions:
        result = {"path": path, **image_caption.to_dict()}
        if attention_directory is not None:
            stem = Path(path).stem
            stem_counts[stem.lower()] += 1
            count = stem_counts[stem.lower()]
            name = f"{stem}.attention.svg" if count == 1 else f"{stem}.attention-{count}.svg"
            svg = render_attention_svg(decode_image(path), image_caption)
            (attention_directory / name).write_text(svg, "utf-8")
            result["attention"] = str(attention_directory / name)
        yield result
