import pytest

from edgenas.report.console import ConsoleProgress
from edgenas.runs.state import RunState
from tests.support.reports import (
    DEMONSTRATION_PATH,
    create_captioner_events,
    parse_events,
    read_stored_events,
)


def show_events(stored_events, *, quiet=False):
    """Show the events, then start a stage, which always logs a line."""
    state = RunState()
    with ConsoleProgress(get_remaining_s=lambda: 75, quiet=quiet) as progress:
        for event in parse_events(stored_events):
            state.apply(event)
            progress.show_event(event, state)
        progress.start_stage("Last stage")


@pytest.mark.parametrize(
    ("event_count", "expected"),
    [(2, "validation BLEU-4 25.0"), (4, "winner's BLEU-4 25.0 (not timed): 16x16: 8")],
)
def test_show_event_formats_the_task_metric(capsys, event_count, expected):
    show_events(create_captioner_events()[:event_count])
    assert capsys.readouterr().err.splitlines()[-1] == f"Last stage | 1:15 left | {expected}"


def test_show_event_attributes_a_supernet_epoch_to_the_supernet(capsys):
    events = read_stored_events(DEMONSTRATION_PATH, "start", "epoch")[:2]
    show_events(events)
    expected = f"supernet's validation accuracy {events[1]['val_accuracy']:.1%}"
    assert expected in capsys.readouterr().err


def test_show_event_prints_nothing_when_quiet(capsys):
    show_events(create_captioner_events(), quiet=True)
    assert capsys.readouterr().err == ""
