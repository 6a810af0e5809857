"""`edgenas measure`."""

import json
from typing import Annotated

from typer import Argument, Option

import edgenas
from edgenas.cli import options


def measure(
    model: Annotated[str, Argument(metavar="MODEL.onnx|BUNDLE|GENOTYPE_FILE")],
    profile: options.Profile = "auto",
    precision: options.Precision = None,
    image_size: options.ImageSize = None,
    cells: options.Cells = None,
    channels: options.Channels = None,
    classes: Annotated[
        int | None, Option(metavar="N", help="For a genotype file. Default: 10.")
    ] = None,
    memory_budget: options.MemoryBudget = None,
    as_json: options.Json = False,
) -> None:
    """Count a model's parameters and multiply-adds, and time it here."""
    measurement = edgenas.measure(
        model,
        profile=profile,
        precision=precision,
        image_size=image_size,
        classes=classes,
        cells=cells,
        channels=channels,
        memory_budget=memory_budget,
    )
    if as_json:
        print(json.dumps(measurement))
        return

    from edgenas.report.render import print_sections
    from edgenas.report.sections import build_measurement_section

    print_sections([build_measurement_section(measurement)])
