"""Resolves a task's name to its classes. A task's modules are imported on first use."""

from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, NamedTuple

from edgenas.core.errors import EdgenasError
from edgenas.core.records import JsonObject
from edgenas.runs.events import StartEvent
from edgenas.tasks.spec import TaskSpec

if TYPE_CHECKING:
    from edgenas.tasks.reporter import TaskReporter
    from edgenas.tasks.task import Task


class TaskEntry(NamedTuple):
    """The import path of each of a task's classes, as "module:name"."""

    spec: str
    task: str
    reporter: str


def _create_entry(package: str, prefix: str) -> TaskEntry:
    return TaskEntry(
        spec=f"edgenas.tasks.{package}.spec:{prefix}Spec",
        task=f"edgenas.tasks.{package}.task:{prefix}Task",
        reporter=f"edgenas.tasks.{package}.reporter:{prefix}Reporter",
    )


TASKS = {
    "classification": _create_entry("classification", "Classification"),
    "captioning": _create_entry("captioning", "Captioning"),
}
DEFAULT_TASK = "classification"


def get_spec_type(name: str) -> type[TaskSpec]:
    return resolve_name(_get_entry(name).spec)


def create_task(spec: TaskSpec) -> "Task[Any, Any]":
    """Return the task's torch half. This imports torch."""
    return resolve_name(_get_entry(spec.name).task)(spec)


def create_reporter(spec: TaskSpec) -> "TaskReporter":
    return resolve_name(_get_entry(spec.name).reporter)(spec)


def load_spec(start: StartEvent) -> TaskSpec:
    """Return the task of the run that `start` began."""
    fields = start.task
    if not fields:  # run format 1 stored no task for a classifier
        fields = {"name": "classification", "class_count": len(start.classes)}
    elif "name" not in fields:  # and no name for a captioner
        fields = {"name": "captioning", **fields}
    return get_spec_type(fields["name"]).model_validate(fields)


def migrate_request(request: JsonObject) -> JsonObject:
    """Return a stored request in the current format, with its task's name and options."""
    if "task" in request:
        return request
    request, settings = dict(request), dict(request["settings"])
    if request.get("captions") is None:
        request.pop("captions", None)
        return request | {"task": "classification"}
    options = {name: settings.pop(name) for name in ("fine_tune", "decoder_size")}
    return request | options | {"task": "captioning", "name": "train", "settings": settings}


def _get_entry(name: str) -> TaskEntry:
    if name not in TASKS:
        raise EdgenasError(
            f"The task {name!r} is unknown; this version of edgenas has {', '.join(TASKS)}."
        )
    return TASKS[name]
