"""The settings of the four algorithms, and the sequence of epochs that each gives."""

import math
from typing import Literal, NamedTuple

from pydantic import Field

from edgenas.core.records import Record

Algorithm = Literal["darts", "pdarts", "xnas", "ecopronas"]

PEAK_LEARNING_RATE = 0.025
# P-DARTS. The tuples are indexed by stage.
_STAGE_DEPTHS, _STAGE_SKIP_DROPOUTS = (5, 11, 17), (0.0, 0.4, 0.7)
OP_COUNTS_AFTER_STAGE = (5, 3)
_STAGE_WARMUP_FRACTION, _PAPER_STAGE_EPOCHS, _SKIP_DROPOUT_DECAY = 0.4, 25, 0.2
# ECoProNAS. Its 65 epochs are 5 of warm-up, 11 rounds, and 5 of refinement.
RECOVERY_EPOCHS = 4
_WARMUP_AND_REFINEMENT_FRACTION = 5 / 65
_GROWTH_FACTOR = 2.5
_SAMPLING_FRACTION = 0.3


class Phase(NamedTuple):
    """The settings of one epoch."""

    name: Literal["warm-up", "architecture", "recovery", "refinement", "sampling"]
    learning_rate: float
    layout_update: Literal["wipeout", "prune_and_grow", "next_stage"] | None = None
    """The change to the supernet at the end of the epoch."""
    skip_dropout: float = 0.0

    @property
    def updates_architecture(self) -> bool:
        return self.name in ("architecture", "refinement")


class SupernetSearchConfig(Record):
    """An algorithm and its hyperparameters. The run stores it in its `supernet` event."""

    algorithm: Algorithm
    epochs: float
    """An epoch is a pass over half the images. With a fraction, every epoch is shortened."""
    cells: int = 8
    """The initial depth. For P-DARTS, the depth of the last stage."""
    channels: int = 16
    nodes: int = 4
    batch_size: int = 64
    min_learning_rate: float = Field(
        default=0.0,
        validation_alias="least_learning_rate",
        serialization_alias="least_learning_rate",
    )
    """The end of the weights' cosine schedule."""
    adam_learning_rate: float | None = None
    """With None, the mixing weights take exponentiated-gradient steps."""
    shares_mixtures: bool = True
    """Whether all normal cells share one table of mixing weights, and all reduction cells one."""
    max_skips: int | None = Field(
        default=None, validation_alias="most_skips", serialization_alias="most_skips"
    )
    """The maximum number of skip connections in a normal cell."""
    samples_networks: bool = False
    """End with epochs that train one sampled subnet per step. Weights that were trained only in
    a mixture score no better than chance in a single subnet."""
    mirrors: bool = False
    """Mirror the images, as the papers do. That would change the targets of some datasets."""

    @property
    def max_cells(self) -> int:
        """The final number of cells, unless a limit stops the growth."""
        if self.algorithm != "ecopronas":
            return self.cells
        return round(_GROWTH_FACTOR * self.cells)

    def get_stage_depth(self, stage: int) -> int:
        """Return the number of cells with which `stage` begins. Only P-DARTS has several."""
        if self.algorithm != "pdarts":
            return self.cells
        return max(round(self.cells * _STAGE_DEPTHS[stage] / _STAGE_DEPTHS[-1]), min(self.cells, 3))

    def list_phases(self) -> list[Phase]:
        """Return the settings of each epoch."""
        epoch_count = math.ceil(self.epochs)
        if self.algorithm == "pdarts":
            return self._list_pdarts_phases(max(epoch_count, len(_STAGE_DEPTHS)))
        phases = [Phase("architecture", rate) for rate in self._list_cosine_rates(epoch_count)]
        if self.algorithm == "xnas":
            return [phase._replace(layout_update="wipeout") for phase in phases]
        if self.algorithm == "ecopronas":
            phases = _divide_into_rounds(phases)
        if self.samples_networks:
            rates = self._list_cosine_rates(math.ceil(_SAMPLING_FRACTION * epoch_count))
            phases += [Phase("sampling", rate) for rate in rates]
        return phases

    def _list_cosine_rates(self, epoch_count: int) -> list[float]:
        span = PEAK_LEARNING_RATE - self.min_learning_rate
        factors = (
            (1 + math.cos(math.pi * epoch / epoch_count)) / 2 for epoch in range(epoch_count)
        )
        return [self.min_learning_rate + span * factor for factor in factors]

    def _list_pdarts_phases(self, total_epochs: int) -> list[Phase]:
        phases = []
        for stage, dropout in enumerate(_STAGE_SKIP_DROPOUTS):
            epoch_count = (total_epochs + stage) // len(_STAGE_DEPTHS)
            warmup_epochs = int(_STAGE_WARMUP_FRACTION * epoch_count)
            for epoch, rate in enumerate(self._list_cosine_rates(epoch_count)):
                if epoch < warmup_epochs:
                    factor = 1 - (epoch + 1) / epoch_count
                    phases.append(Phase("warm-up", rate, skip_dropout=dropout * factor))
                else:
                    decay = _SKIP_DROPOUT_DECAY * (epoch - warmup_epochs)
                    factor = math.exp(-(decay * _PAPER_STAGE_EPOCHS / epoch_count))
                    phases.append(Phase("architecture", rate, skip_dropout=dropout * factor))
            if stage < len(OP_COUNTS_AFTER_STAGE):
                phases[-1] = phases[-1]._replace(layout_update="next_stage")
        return phases


def _divide_into_rounds(phases: list[Phase]) -> list[Phase]:
    """Return ECoProNAS's schedule: warm-up, rounds of pruning and recovery, then refinement."""
    warmup_epochs = round(_WARMUP_AND_REFINEMENT_FRACTION * len(phases))
    refinement_epochs = max(warmup_epochs, 1)

    def assign_role(epoch: int, phase: Phase) -> Phase:
        if epoch >= len(phases) - refinement_epochs:
            return phase._replace(name="refinement")
        if epoch < warmup_epochs:
            return phase._replace(name="warm-up")
        if (epoch - warmup_epochs) % (1 + RECOVERY_EPOCHS):
            return phase._replace(name="recovery")
        return phase._replace(layout_update="prune_and_grow")

    return [assign_role(epoch, phase) for epoch, phase in enumerate(phases)]


SUPERNET_CONFIGS: dict[str, SupernetSearchConfig] = {
    config.algorithm: config
    for config in (
        SupernetSearchConfig(
            algorithm="darts", epochs=50, min_learning_rate=1e-3, adam_learning_rate=3e-4
        ),
        SupernetSearchConfig(
            algorithm="pdarts",
            epochs=75,
            cells=17,
            batch_size=96,
            adam_learning_rate=6e-4,
            max_skips=2,
        ),
        SupernetSearchConfig(algorithm="xnas", epochs=50, min_learning_rate=1e-3),
        SupernetSearchConfig(
            algorithm="ecopronas",
            epochs=65,
            nodes=3,
            min_learning_rate=1e-3,
            shares_mixtures=False,
            max_skips=2,
        ),
    )
}
