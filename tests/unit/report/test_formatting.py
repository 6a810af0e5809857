from pathlib import Path

from edgenas.report.formatting import describe_plan, list_next_commands
from edgenas.runs.state import RunState
from tests.support.reports import create_captioner_events, create_state


def test_list_next_commands_resumes_the_first_training_with_the_task_command():
    commands = list_next_commands(Path("my run"), create_state(create_captioner_events()[:2]))
    assert commands["resume_training"] == "edgenas caption train --resume 'my run'"
    assert commands["evaluate"] == "edgenas caption evaluate 'my run'"


def test_list_next_commands_resumes_a_later_training_with_train():
    events, expected = create_captioner_events(), "edgenas train --resume run"
    assert list_next_commands(Path("run"), create_state(events))["resume_training"] == expected
    commands = list_next_commands(Path("run"), create_state(events[:-1]), unfinished_command=1)
    assert commands["resume_training"] == expected


def test_list_next_commands_prefixes_a_path_that_looks_like_an_option():
    commands = list_next_commands(Path("-run"), RunState())
    assert commands["export"] == "edgenas export ./-run"
    assert "evaluate" not in commands


def test_describe_plan_lists_each_memory_saving():
    plan = {"amp": "bf16", "micro_batch_size": 8, "checkpointed_blocks": 1, "cuda_graph": True}
    assert describe_plan({"plan": plan, "batch_size": 32}) == (
        "batches of 32 in micro-batches of 8, 1 block checkpointed, bf16, as a CUDA graph"
    )
