"""The input, checkpoint state and result of a supernet search."""

from pydantic import Field

from edgenas.algorithms.darts.budget import LatencyBudget
from edgenas.algorithms.darts.config import SupernetSearchConfig
from edgenas.core.records import ImageSize, JsonObject, Record
from edgenas.spaces.darts.layout import Layout


class SupernetSearchSetup(Record):
    """The task-independent inputs of a supernet search."""

    config: SupernetSearchConfig
    input_size: ImageSize
    budget: LatencyBudget | None = None
    seed: int = 0
    seconds: float | None = None
    """The time limit. Each epoch is shortened to fit in an equal part of it."""


class SupernetSearchState(Record):
    """The part of a supernet search's checkpoint that is not tensors."""

    layout: Layout
    epoch: int = 0
    epoch_steps: int = 0
    epoch_loss_sum: float = 0.0
    stage: int = 0
    grown_at_epoch: int = 0
    penalties: list[list[list[float]]] | None = None
    """The latency penalties, as computed at the start of the last architecture epoch."""
    last_report: JsonObject | None = None
    """The fields of the last SupernetEpochEvent."""


class SupernetResult(Record):
    """The final supernet."""

    layout: Layout
    logits: list[list[list[float]]]
    weights: bytes | None
    """The file from which subnets inherit. None if the algorithm retrains from random weights."""
    step_fraction: float = Field(
        validation_alias="share_of_steps", serialization_alias="share_of_steps"
    )
    """The fraction of the configured steps that fitted in the time limit."""
