"""Building schedules and jobs from a command's settings and the run's weights."""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

from edgenas.core.records import Architecture, Candidate, Schedule
from edgenas.execution.jobs import InitialWeights, MeasureJob, Teacher, TrainJob, TrainJobResult
from edgenas.runs.directory import RunDirectory
from edgenas.tasks.spec import TaskSpec
from edgenas.training.recipes import select_batch_size
from edgenas.training.trainer import MIN_TRAINING_S
from edgenas.workflows.presets import PRESETS
from edgenas.workflows.settings import TrainSettings

SUPERNET_STEM, BACKBONE_STEM = "supernet", "encoder"
"""The stems of the weights files that are not a candidate's."""

_PILOT_STEPS = 12
_MAX_PILOT_BATCH_SIZE = 128


class TrainingOrigin(NamedTuple):
    """With the architecture, all that is needed to repeat a training."""

    schedule: Schedule
    parent: str | None = None
    """The file of the initial weights."""
    teacher: str | None = None
    """The file of the teacher's weights."""


class CompletedTraining(NamedTuple):
    result: TrainJobResult
    origin: TrainingOrigin


@dataclass(frozen=True)
class JobFactory:
    spec: TaskSpec
    settings: TrainSettings
    directory: RunDirectory
    max_batch_size: int
    train_count: int
    val_count: int

    def create_measure_job(
        self, architecture: Architecture, *, timed: bool = True, careful: bool = False
    ) -> MeasureJob:
        return MeasureJob(task=self.spec, architecture=architecture, timed=timed, careful=careful)

    def create_schedule(
        self,
        epochs: float,
        timeout_s: float | None,
        *,
        batch_size: int | None = None,
        fill_time: bool = False,
        test_transforms: bool = False,
    ) -> Schedule:
        """The batch size defaults to the option's, then the preset's, then one that suits."""
        preset = PRESETS.get(self.settings.preset or "")
        image_count = epochs * self.train_count
        return Schedule(
            epochs=epochs,
            batch_size=batch_size
            or self.settings.batch_size
            or (preset and preset.batch_size)
            or select_batch_size(self.max_batch_size, image_count, self.train_count),
            seconds=None if timeout_s is None else max(timeout_s, MIN_TRAINING_S),
            fill_time=fill_time,
            seed=self.settings.seed,
            test_transforms=test_transforms,
            paper=preset.recipe if preset else None,
        )

    def create_pilot_schedule(self, timeout_s: float) -> Schedule:
        """Return a schedule of a few steps, which is enough to time one."""
        batch_size = self.settings.batch_size or select_batch_size(
            min(self.max_batch_size, _MAX_PILOT_BATCH_SIZE), math.inf, self.train_count
        )
        epochs = _PILOT_STEPS * batch_size / self.train_count
        seconds = max(timeout_s, MIN_TRAINING_S)
        return Schedule(epochs=epochs, batch_size=batch_size, seconds=seconds)

    def create_train_job(
        self,
        architecture: Architecture,
        schedule: Schedule,
        parent: str | None,
        previous_epochs: float,
        teacher: Candidate | None,
    ) -> TrainJob:
        """`parent` names the file of the initial weights, which have had `previous_epochs`."""
        # A new seed gives a new image order. Otherwise a partial epoch would repeat the last one.
        seed = schedule.seed + math.ceil(1000 * previous_epochs)
        read_tensors = self.directory.read_tensors
        return TrainJob(
            task=self.spec,
            architecture=architecture,
            schedule=schedule.model_copy(update={"seed": seed}),
            initial_weights=create_initial_weights(parent, read_tensors(parent))
            if parent
            else None,
            teacher=Teacher(
                architecture=teacher.architecture, weights=read_tensors(teacher.weights)
            )
            if teacher
            else None,
            previous_epochs=previous_epochs,
        )


def get_weights_source(file_name: str) -> Literal["model", "supernet", "backbone"]:
    """Return what a run's weights file holds, which its stem tells."""
    stem = file_name.partition("-")[0]
    if stem == SUPERNET_STEM:
        return "supernet"
    return "backbone" if stem == BACKBONE_STEM else "model"


def create_initial_weights(file_name: str, tensors: bytes) -> InitialWeights:
    return InitialWeights(source=get_weights_source(file_name), tensors=tensors)
