"""A task that predicts one box for each image, built on the task protocol alone.

It uses what object detection needs: letterboxing, annotations in original pixels, augmentation of
boxes, a head that reads two strides and has genes, and a graph with two outputs.
"""

from edgenas.runner import registry as runner_registry
from edgenas.tasks import registry

TASK_NAME = "localization"
PREDICTOR_PATH = f"{__name__}.predictor:Localizer"


def register_localization(monkeypatch):
    """Add the task to both registries of this process."""
    entry = registry.TaskEntry(
        spec=f"{__name__}.spec:LocalizationSpec",
        task=f"{__name__}.task:LocalizationTask",
        reporter=f"{__name__}.reporter:LocalizationReporter",
    )
    monkeypatch.setitem(registry.TASKS, TASK_NAME, entry)
    monkeypatch.setitem(runner_registry.PREDICTORS, TASK_NAME, PREDICTOR_PATH)
