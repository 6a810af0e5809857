"""Options that several commands share."""

from typing import Annotated

from typer import Argument, Option

Profile = Annotated[
    str,
    Option(
        metavar="NAME|FILE",
        help="auto, cpu, cuda, cuda-torch, jetson-agx, jetson-orin-nx, jetson-orin-nano, "
        "jetson-thor, or a TOML file.",
    ),
]
LaterProfile = Annotated[
    str | None, Option(metavar="NAME|FILE", help="Default: the run's, or for a new run auto.")
]
Images = Annotated[
    list[str], Argument(metavar="IMAGE|DIRECTORY...", help="Directories are recursed.")
]
Runtime = Annotated[
    str | None,
    Option(metavar="onnxruntime|tensorrt", help="Default: TensorRT if it has an engine."),
]
EngineLatencyBudget = Annotated[
    float | None, Option(metavar="MS", help="For an engine. Default: the bundle's.")
]
Beam = Annotated[
    int | None,
    Option(metavar="N", help="A captioner's beam; 1 is greedy. Default: 3, or a bundle's."),
]
RunPath = Annotated[
    str | None,
    Argument(metavar="[RUN]", help="A run's directory. Default: the latest under this directory."),
]
CandidateId = Annotated[
    int | None, Option(metavar="ID", help="A candidate from the front. Default: the winner.")
]
Preset = Annotated[
    str | None,
    Option(metavar="NAME", help="A published protocol, such as pdarts-cifar10, or demonstration."),
]
Precision = Annotated[str | None, Option(metavar="fp32|fp16|int8", help="Default: the profile's.")]
NewRun = Annotated[
    str | None, Option(metavar="RUN", help="A new directory for the run. Default: runs/DATE-TIME.")
]
BatchSize = Annotated[
    int | None,
    Option(metavar="N", help="Images per update. Default: set by the training's length."),
]
ImageSize = Annotated[
    str | None, Option(metavar="N|HxW", help="Default: the file's own, or else 32.")
]
Cells = Annotated[int | None, Option(metavar="N", help="For DARTS cells. Default: the papers'.")]
Channels = Annotated[
    int | None,
    Option(metavar="N", help="Of the first DARTS cell. Default: the papers', or the profile's."),
]
MaxImages = Annotated[int | None, Option(metavar="N", help="Read at most N training images.")]
MemoryBudget = Annotated[
    str | None,
    Option(metavar="2GiB", help="For the whole command. Default: most of what is free."),
]
Seed = Annotated[
    int | None, Option(metavar="N", help="For the splits, the search and the training. Default: 0.")
]
Cluster = Annotated[
    str | None,
    Option(metavar="ADDRESS|none", help="A scheduler's. Default: the run's, or else this machine."),
]
Tls = Annotated[str | None, Option(metavar="DIRECTORY", help="The cluster's certificates.")]
Quiet = Annotated[bool, Option("--quiet", help="Show no progress.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
