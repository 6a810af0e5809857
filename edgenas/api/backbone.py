"""`edgenas.feature_extractor`: a run's or a genotype file's network, for use in other code."""

from pathlib import Path

from edgenas.api.results import open_run
from edgenas.core.errors import EdgenasError
from edgenas.core.options import PathLike, parse_size
from edgenas.core.progress import print_warning
from edgenas.core.records import ImageSize
from edgenas.runs.directory import RunDirectory
from edgenas.spaces.backbone import Backbone
from edgenas.spaces.registry import read_genotype_file


def feature_extractor(
    source: PathLike | None = None,
    *,
    candidate: int | None = None,
    image_size: int | str | ImageSize | None = None,
    cells: int | None = None,
    channels: int | None = None,
) -> Backbone:
    """Return a network without its head, on the CPU and in evaluation mode.

    A run, by default the latest, gives its winner or a `candidate` with its trained weights. A
    genotype file gives an untrained network, which the other options size.
    """
    if source is not None and (path := Path(source).expanduser()).is_file():
        if candidate is not None:
            raise EdgenasError(f"Only a run has candidates, and {path} is a genotype file.")
        size = parse_size(image_size)
        architecture = read_genotype_file(path, size, cells, channels, print_warning)
        if "backbone" in architecture:
            raise EdgenasError(
                f"{path} is a sub-network of a pretrained network, whose weights must be fitted "
                "to it on images. Pass its run instead, or create one with `edgenas train`."
            )
        return Backbone(architecture).eval()
    if (image_size, cells, channels) != (None, None, None):
        raise EdgenasError("image_size, cells and channels size a genotype file, and not a run.")
    run = open_run(source)
    trained = run.state.get_candidate(candidate)
    backbone = Backbone(trained.architecture)
    backbone.load_weights(RunDirectory(run.path).read_tensors(trained.weights))
    return backbone.eval()
