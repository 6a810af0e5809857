"""The options of a search or a training, and the request that a run stores."""

from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from edgenas.core.errors import EdgenasError
from edgenas.core.options import Bytes, Milliseconds
from edgenas.core.records import Architecture, ExtensibleRecord, Precision, Record
from edgenas.device.profiles import BatchSize, Profile, Seconds
from edgenas.execution.cluster.transport.endpoint import Endpoint
from edgenas.spaces.pretrained.names import is_pretrained_space, parse_backbone_names
from edgenas.tasks.registry import get_spec_type
from edgenas.workflows.presets import PRESETS

_BUDGET_MARGIN = 0.03


def _validate_preset(name: str) -> str:
    if name not in PRESETS:
        raise ValueError(f"{name!r} should be one of {', '.join(PRESETS)}")
    return name


def _validate_space(name: str) -> str:
    if is_pretrained_space(name):
        return f"timm:{','.join(parse_backbone_names(name))}"
    if name not in ("auto", "edge", "darts"):
        raise ValueError(f"{name!r} should be auto, edge, darts, timm or timm:NAME")
    return name


class TrainSettings(Record):
    preset: Annotated[str, AfterValidator(_validate_preset)] | None = None
    latency_budget: Milliseconds | None = None
    memory_budget: Bytes | None = None
    time: Seconds | None = None
    epochs: float | None = Field(None, gt=0, le=100_000, allow_inf_nan=False)
    batch_size: BatchSize | None = None
    max_images: int | None = Field(None, ge=1)
    seed: int = Field(0, ge=0, lt=2**32)


class SearchSettings(TrainSettings):
    algorithm: Literal["ca-nas", "ecopronas", "pdarts", "xnas", "darts"] = "ca-nas"
    space: Annotated[str, AfterValidator(_validate_space)] = "auto"
    precision: Precision | None = None
    power_mode: str | None = None
    evaluations: int | None = Field(None, ge=1, le=100_000)
    final_epochs: float | None = Field(None, ge=0, le=100_000, allow_inf_nan=False)
    cells: int | None = Field(None, ge=1, le=25)
    channels: int | None = Field(None, ge=2, le=512)

    @property
    def uses_supernet(self) -> bool:
        return self.algorithm != "ca-nas" or self.space == "darts"

    @property
    def latency_limit_ms(self) -> float | None:
        """3% under the budget, so that the winner meets the budget when it is measured again."""
        return self.latency_budget and self.latency_budget * (1 - _BUDGET_MARGIN)

    def apply_preset(self) -> "SearchSettings":
        """Return the settings with the preset's value for each option that was not provided."""
        if self.preset is None:
            return self
        preset, provided = PRESETS[self.preset], self.model_dump(exclude_unset=True)
        algorithm = preset.search["algorithm"]
        if provided.get("algorithm", algorithm) != algorithm:
            raise EdgenasError(
                f"The preset {self.preset} is for {algorithm}, not --algorithm {self.algorithm}."
            )
        if self.latency_budget and "cells" in preset.network:
            raise EdgenasError(
                f"The preset {self.preset} fixes its winner's size, so it takes no latency budget."
            )
        return self.model_validate({"final_epochs": preset.final_epochs} | preset.search | provided)

    def require_consistent(self) -> None:
        if self.algorithm != "ca-nas" and self.space not in ("auto", "darts"):
            raise EdgenasError(f"{self.algorithm} searches the darts space, not {self.space}.")
        if self.algorithm != "ca-nas" and self.evaluations:
            raise EdgenasError(f"--evaluations does not apply to {self.algorithm}.")
        if not self.uses_supernet and (self.cells or self.channels):
            raise EdgenasError("--cells and --channels need --space darts, or another --algorithm.")


class ExportSettings(Record):
    precision: Precision | None = None
    max_batch: int = Field(1, ge=1, le=1024)
    latency_budget: Milliseconds | None = None
    allow_accuracy_drop: bool = False
    memory_budget: Bytes | None = None


class Request(ExtensibleRecord):
    """A command's complete input, which the run stores for a resume.

    Its task fields are the options that `TaskSpec.list_images` and `from_targets` take.
    """

    name: Literal["search", "train"]
    task: str
    settings: TrainSettings | SearchSettings = Field(union_mode="left_to_right")
    profile: Profile
    data: str
    """The source of the images."""
    architecture: Architecture | None = None
    """The network to train in a new run."""
    encoder: tuple[str, str] | None = None
    """The run, and the weights file in it, from which `architecture` takes its backbone."""
    candidate: int | None = None
    """The candidate to train further."""
    cluster: Endpoint | None = None

    @property
    def measures_latency(self) -> bool:
        """A task with a fixed schedule is timed before its training only to check a budget."""
        if self.name == "search" or self.settings.latency_budget:
            return True
        return not get_spec_type(self.task).has_fixed_schedule()
