"""`edgenas caption evaluate`."""

from functools import partial
from pathlib import Path
from typing import Any, cast

from edgenas.api.captioning.runs import find_captioner_run, load_captioner, load_captioning_spec
from edgenas.core.options import PathLike, validate_options
from edgenas.core.progress import ProgressReporter
from edgenas.data.splits import Dataset, Split
from edgenas.device.detection import detect_machine
from edgenas.device.profiles import select_profile
from edgenas.report.console import ConsoleProgress
from edgenas.runs.directory import DATASET_NAME, RunDirectory
from edgenas.runs.journal import Journal
from edgenas.tasks.captioning.evaluator import CaptioningEvaluator
from edgenas.tasks.captioning.source import (
    get_default_image_directory,
    list_captions,
    resolve_captions_path,
    resolve_image_directory,
)
from edgenas.tasks.evaluation import evaluate_split
from edgenas.workflows.dataset_setup import load_dataset
from edgenas.workflows.requests import load_request
from edgenas.workflows.resources import create_guard_settings
from edgenas.workflows.settings import ExportSettings


def evaluate_captioner(
    run: PathLike | None = None,
    *,
    beam: int | None = None,
    data: PathLike | None = None,
    images: PathLike | None = None,
    profile: PathLike | None = None,
    memory_budget: int | str | None = None,
    quiet: bool = False,
) -> dict[str, Any]:
    """Return BLEU-1 to 4 of greedy and of `beam` decoding, and the generated captions.

    The images are the run's test split, or else those of the file of captions `data`: its test
    split if it has one, and otherwise all of them. `images` is their directory.
    """
    settings = validate_options(ExportSettings, memory_budget=memory_budget)
    directory, machine = find_captioner_run(run), detect_machine()
    journal = Journal(directory)
    spec, request = (
        load_captioning_spec(journal, beam),
        load_request(journal, settings.memory_budget),
    )
    selected_profile = select_profile(profile, machine) if profile else request.profile
    root = None if images is None else resolve_image_directory(images)
    with ConsoleProgress(quiet=quiet) as progress:
        if data is None:
            dataset = load_dataset(directory, spec, root or request.data, "--images")
        else:
            dataset = _load_test_dataset(resolve_captions_path(data), root, directory, progress)
        # torch takes seconds to import, so it is imported after the options have been accepted.
        from edgenas.training.step.guards import create_memory_guards
        from edgenas.training.step.plan import create_plan_rules

        progress.start_stage(f"Captioning {len(dataset.test.paths):,} images")
        device = create_plan_rules(selected_profile, machine).device
        guard_settings = create_guard_settings(selected_profile, request.settings.memory_budget)
        with create_memory_guards(device, machine.is_jetson, guard_settings) as guards:
            captioner = load_captioner(journal, spec, device, guards.training)
            beams = {"greedy": 1} | ({f"beam {spec.beam}": spec.beam} if spec.beam > 1 else {})
            models = {name: partial(captioner.predict_batch, beam=beams[name]) for name in beams}
            evaluation = evaluate_split(
                models, spec, dataset, dataset.test, captioner.input_size, guards.host, progress
            )
    evaluators = cast(dict[str, CaptioningEvaluator], evaluation.evaluators)
    greedy = evaluators["greedy"]
    return {
        "images": evaluation.image_count,
        "bleu": {name: evaluator.compute_bleu() for name, evaluator in evaluators.items()},
        "captions": [
            {"path": dataset.test.paths[index], "references": greedy.references[row]}
            | {name: evaluator.captions[row] for name, evaluator in evaluators.items()}
            for row, index in enumerate(greedy.indices)
        ],
    }


def _load_test_dataset(
    captions_path: str, root: str | None, directory: RunDirectory, progress: ProgressReporter
) -> Dataset:
    """Return a dataset whose test split is that of the file, or else all of its images."""
    listing = list_captions(captions_path, root or get_default_image_directory(captions_path))
    paths = listing.list_paths()
    if "test" in listing.splits:
        (paths,) = listing.splits["test"].values()
    train_names = {Path(path).name for path in directory.read_json(DATASET_NAME)["train"]["paths"]}
    if overlapping := [path for path in paths if Path(path).name in train_names]:
        progress.show_warning(
            f"{len(overlapping):,} of these {len(paths):,} images have the name of one that the "
            f"captioner was trained on, such as {overlapping[0]!r}. If they are the same images, "
            "that inflates the scores. Without --data, the run's test images are used."
        )
    empty = Split(paths=[], labels=[])
    return Dataset(
        root=listing.root,
        classes=[],
        train=empty,
        val=empty,
        test=Split(paths=paths, labels=[0 for _ in paths]),
        listed_images=len(paths),
        annotations=listing.annotations,
    )
