"""`edgenas search`."""

from typing import Annotated

from typer import Argument, Option

import edgenas
from edgenas.cli import options
from edgenas.cli.report import print_run
from edgenas.core.errors import EdgenasError


def search(
    run: Annotated[
        str | None,
        Argument(
            metavar="[RUN]", help="With --resume. Default: the latest run under this directory."
        ),
    ] = None,
    profile: options.Profile = "auto",
    data: Annotated[
        str | None,
        Option(
            metavar="PATH|NAME",
            help="Class directories, a CSV of labels, cifar10, cifar100 or fashion-mnist. "
            "Default: a bundled sample.",
        ),
    ] = None,
    latency_budget: Annotated[
        str | None, Option(metavar="MS", help="The maximum median latency of one inference.")
    ] = None,
    time: Annotated[
        str | None,
        Option(
            metavar="10m", help="For the whole command, final training too. Default: the profile's."
        ),
    ] = None,
    algorithm: Annotated[
        str | None, Option(metavar="ca-nas|ecopronas|pdarts|xnas|darts", help="Default: ca-nas.")
    ] = None,
    space: Annotated[
        str,
        Option(
            metavar="auto|edge|darts|timm:NAME",
            help="timm starts from pretrained networks; edge from scratch.",
        ),
    ] = "auto",
    preset: options.Preset = None,
    precision: options.Precision = None,
    memory_budget: options.MemoryBudget = None,
    seed: options.Seed = None,
    out: options.NewRun = None,
    evaluations: Annotated[
        int | None, Option(metavar="N", help="Train N candidates. Lifts the default time limit.")
    ] = None,
    batch_size: options.BatchSize = None,
    epochs: Annotated[
        float | None,
        Option(
            metavar="N",
            help="The maximum for one candidate, or a supernet. Lifts the default time limit.",
        ),
    ] = None,
    final_epochs: Annotated[
        float | None,
        Option(
            metavar="N", help="The winner's training; 0 skips it. Default: the time left, or 30."
        ),
    ] = None,
    cells: options.Cells = None,
    channels: options.Channels = None,
    max_images: options.MaxImages = None,
    cluster: options.Cluster = None,
    tls: options.Tls = None,
    power_mode: Annotated[
        str | None, Option(metavar="NAME", help="The power mode of the cluster's target boards.")
    ] = None,
    resume: Annotated[bool, Option("--resume", help="Continue a stopped search.")] = False,
    quiet: options.Quiet = False,
) -> None:
    """Find and train the best network for a latency budget."""
    arguments = dict(locals())
    if arguments.pop("run") is not None:
        if not resume:
            raise EdgenasError(f"{run!r} needs an option before it: --data, --out or --resume.")
        arguments["resume"] = run
    print_run(edgenas.search(**arguments))
