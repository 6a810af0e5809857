"""`edgenas caption`."""

import json
from typing import Annotated

from typer import Argument, Option

import edgenas
from edgenas.cli import options
from edgenas.cli.report import print_run

_Images = Annotated[
    str | None,
    Option(
        metavar="DIRECTORY",
        help="Holds the images, at any depth. Default: the captions' directory.",
    ),
]


def train(
    encoder: Annotated[
        str | None,
        Argument(metavar="RUN|GENOTYPE_FILE|timm:NAME", help="The encoder, or the run to resume."),
    ] = None,
    data: Annotated[
        str | None, Option(metavar="FILE", help="Flickr-style captions, or COCO's caption JSON.")
    ] = None,
    images: _Images = None,
    candidate: options.CandidateId = None,
    fine_tune: Annotated[
        bool, Option("--fine-tune", help="Train the encoder too. Default: it is frozen.")
    ] = False,
    image_size: Annotated[
        str | None, Option(metavar="N|HxW", help="Default: the encoder's own; 224 for timm:NAME.")
    ] = None,
    cells: options.Cells = None,
    channels: options.Channels = None,
    decoder_size: Annotated[
        int | None, Option(metavar="N", help="Default: 128 to 512, by the captions' count.")
    ] = None,
    epochs: Annotated[
        float | None, Option(metavar="N", help="Default: 10, or more for few images.")
    ] = None,
    time: Annotated[
        str | None, Option(metavar="10m", help="The time limit of the whole command.")
    ] = None,
    latency_budget: Annotated[
        str | None, Option(metavar="MS", help="The maximum median latency of a whole caption.")
    ] = None,
    profile: options.LaterProfile = None,
    memory_budget: options.MemoryBudget = None,
    batch_size: options.BatchSize = None,
    max_images: options.MaxImages = None,
    seed: options.Seed = None,
    out: options.NewRun = None,
    cluster: options.Cluster = None,
    tls: options.Tls = None,
    resume: Annotated[bool, Option("--resume", help="Continue a stopped training.")] = False,
    quiet: options.Quiet = False,
) -> None:
    """Train an LSTM with attention on a network's feature map."""
    print_run(edgenas.train_captioner(**locals()))


def evaluate(
    run: options.RunPath = None,
    beam: options.Beam = None,
    data: Annotated[
        str | None, Option(metavar="FILE", help="Other captions. Default: the run's test split.")
    ] = None,
    images: _Images = None,
    profile: options.LaterProfile = None,
    memory_budget: options.MemoryBudget = None,
    quiet: options.Quiet = False,
    as_json: Annotated[bool, Option("--json", help="Print JSON, with every caption.")] = False,
) -> None:
    """Score greedy and beam captions of held-out images with BLEU-1 to 4."""
    arguments = dict(locals())
    del arguments["as_json"]
    evaluation = edgenas.evaluate_captioner(**arguments)
    if as_json:
        print(json.dumps(evaluation))
        return

    from edgenas.report.render import print_sections
    from edgenas.tasks.captioning.reporter import build_evaluation_section

    print_sections([build_evaluation_section(evaluation)])


def predict(
    model: Annotated[str, Argument(metavar="RUN|BUNDLE")],
    images: options.Images,
    beam: options.Beam = None,
    attention: Annotated[
        str | None, Option(metavar="DIRECTORY", help="Write each word's attention as SVG files.")
    ] = None,
    runtime: options.Runtime = None,
    latency_budget: options.EngineLatencyBudget = None,
    as_json: options.Json = False,
) -> None:
    """Caption images: one line each, with path, caption and score."""
    from edgenas.runner.cli import print_predictions

    captions = edgenas.caption(
        model,
        *images,
        beam=beam,
        attention=attention,
        runtime=runtime,
        latency_budget=latency_budget,
    )
    print_predictions(captions, as_json)
