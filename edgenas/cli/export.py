"""`edgenas export`."""

from typing import Annotated

from typer import Option

import edgenas
from edgenas.cli import options
from edgenas.runner.text import escape_unprintable


def export(
    run: options.RunPath = None,
    trt: Annotated[bool, Option("--trt", help="Build and check a TensorRT engine too.")] = False,
    precision: Annotated[
        str | None, Option(metavar="fp32|fp16|int8", help="Default: the search's.")
    ] = None,
    softmax: Annotated[
        bool, Option("--softmax", help="Output probabilities, and write a DeepStream config.")
    ] = False,
    max_batch: Annotated[
        int | None, Option(metavar="N", help="The maximum images in one call. Default: 1.")
    ] = None,
    beam: options.Beam = None,
    candidate: options.CandidateId = None,
    latency_budget: Annotated[
        str | None, Option(metavar="MS", help="The maximum latency. Default: the run's.")
    ] = None,
    allow_accuracy_drop: Annotated[
        bool,
        Option(
            "--allow-accuracy-drop",
            help="Accept a precision that lowers the metric by over a point.",
        ),
    ] = False,
    out: Annotated[
        str | None, Option(metavar="BUNDLE", help="The bundle's directory. Default: RUN/bundle.")
    ] = None,
    data: Annotated[
        str | None,
        Option(
            "--data",
            "--images",
            metavar="PATH",
            help="Where the run's images are, if they have moved.",
        ),
    ] = None,
    memory_budget: options.MemoryBudget = None,
    cluster: options.Cluster = None,
    tls: options.Tls = None,
    quiet: options.Quiet = False,
) -> None:
    """Write a checked bundle: ONNX, a TensorRT engine, a runner and a report."""
    bundle = edgenas.export(**locals())

    from edgenas.report.render import print_sections
    from edgenas.report.sections import build_bundle_sections

    print_sections(build_bundle_sections(bundle.report, bundle.spec))
    print(escape_unprintable(f"Bundle: {bundle.path}"))
