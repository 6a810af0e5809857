"""`edgenas train`."""

from typing import Annotated

from typer import Argument, Option

import edgenas
from edgenas.cli import options
from edgenas.cli.report import print_run


def train(
    source: Annotated[
        str | None,
        Argument(
            metavar="[RUN|GENOTYPE_FILE]", help="Default: the latest run under this directory."
        ),
    ] = None,
    candidate: options.CandidateId = None,
    preset: options.Preset = None,
    epochs: Annotated[
        float | None,
        Option("--epochs", "--final-epochs", metavar="N", help="Default: all of --time, or 30."),
    ] = None,
    time: Annotated[str | None, Option(metavar="10m", help="For the whole command.")] = None,
    data: Annotated[
        str | None,
        Option(metavar="PATH", help="The images for a genotype file, or where a run's have moved."),
    ] = None,
    profile: options.LaterProfile = None,
    memory_budget: options.MemoryBudget = None,
    batch_size: options.BatchSize = None,
    cells: options.Cells = None,
    channels: options.Channels = None,
    image_size: options.ImageSize = None,
    max_images: options.MaxImages = None,
    seed: options.Seed = None,
    out: options.NewRun = None,
    cluster: options.Cluster = None,
    tls: options.Tls = None,
    resume: Annotated[bool, Option("--resume", help="Continue a stopped training.")] = False,
    quiet: options.Quiet = False,
) -> None:
    """Train a run's candidate further, or a genotype file's network."""
    print_run(edgenas.train(**locals()), candidate)
