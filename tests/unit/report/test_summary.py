from edgenas.report.summary import summarize_run
from edgenas.runs.state import RunState
from tests.support.reports import (
    DEMONSTRATION_PATH,
    LATENCY,
    create_captioner_events,
    create_state,
    read_stored_events,
)


def test_summarize_run_stores_a_classifier_metric_as_val_accuracy():
    state = create_state(read_stored_events(DEMONSTRATION_PATH))
    (winner,) = (member for member in summarize_run(state)["front"] if member["winner"])
    assert winner["val_accuracy"] == 1 - state.get_candidate().score.error


def test_summarize_run_uses_the_key_and_scale_of_the_task_metric():
    (member,) = summarize_run(create_state(create_captioner_events(latency=LATENCY)))["front"]
    assert (member["val_bleu4"], member["latency_p50_ms"]) == (25.0, 2.0)


def test_summarize_run_excludes_an_untimed_winner_from_the_front():
    summary = summarize_run(create_state(create_captioner_events()))
    assert (summary["front"], summary["search"]["candidates"]) == ([], 1)


def test_summarize_run_accepts_a_run_without_a_start_event():
    summary = summarize_run(RunState())
    assert (summary["front"], summary["memory"], summary["search"]["space"]) == ([], None, None)
