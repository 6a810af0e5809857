"""Text that several views share: memory plans, measurement conditions and next commands."""

import shlex
from pathlib import Path

from edgenas.core.formatting import format_count
from edgenas.core.records import JsonObject, MeasurementConditions
from edgenas.runs.events import FIRST_COMMAND
from edgenas.runs.state import RunState
from edgenas.tasks import registry


def describe_plan(summary: JsonObject) -> str:
    """Describe a memory plan. `summary` has the `plan` and `batch_size` of a `plan` event."""
    plan, batch_size = summary["plan"], summary["batch_size"]
    batches = f"batches of {batch_size}"
    if plan["micro_batch_size"] < batch_size:
        batches += f" in micro-batches of {plan['micro_batch_size']}"
    block_count = plan["checkpointed_blocks"]
    parts = [
        batches,
        f"{format_count(block_count, 'block')} checkpointed" if block_count else "no checkpointing",
        "fp32" if plan["amp"] == "off" else plan["amp"],
    ]
    if plan["cuda_graph"]:
        parts.append("as a CUDA graph")
    return ", ".join(parts)


def describe_plan_change(summary: JsonObject) -> str:
    """Describe a memory plan and the `reason` for which it was selected."""
    return f"{describe_plan(summary)}, because {summary['reason']}"


def format_conditions(data: JsonObject) -> str:
    """Format the fields of MeasurementConditions that `data` holds among its other keys."""
    fields = {name: data[name] for name in MeasurementConditions.model_fields}
    return str(MeasurementConditions(**fields))


def list_next_commands(
    run_directory: Path, state: RunState, unfinished_command: int | None = None
) -> dict[str, str]:
    """Return the shell commands that continue from a run, by name.

    The names are "export" and "train", which both accept a trailing --candidate; "resume_search";
    "resume_training"; and "evaluate" if the task has such a command. `unfinished_command` is the
    index of the command that "resume_training" resumes. It defaults to the first command if that
    is unfinished, and otherwise to a later one.
    """
    path = str(run_directory)
    path = shlex.quote(f"./{path}" if path.startswith("-") else path)
    uses_tensorrt = state.conditions is not None and state.conditions.runtime == "tensorrt"
    commands = {
        "export": f"edgenas export {path} --trt" if uses_tensorrt else f"edgenas export {path}",
        "train": f"edgenas train {path}",
        "resume_search": f"edgenas search --resume {path}",
        "resume_training": f"edgenas train --resume {path}",
    }
    if state.start is None:
        return commands

    spec = registry.load_spec(state.start)
    if unfinished_command is None and FIRST_COMMAND not in state.finished_commands:
        unfinished_command = FIRST_COMMAND
    if unfinished_command == FIRST_COMMAND and not state.is_search:
        commands["resume_training"] = f"edgenas {spec.train_command} --resume {path}"
    if evaluate_command := registry.create_reporter(spec).evaluate_command:
        commands["evaluate"] = f"edgenas {evaluate_command} {path}"
    return commands
