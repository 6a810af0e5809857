import json
from pathlib import Path

import pytest
from pydantic import ValidationError

from edgenas.core.errors import EdgenasError
from edgenas.runs import events
from edgenas.runs.event_log import EventLog, read_events_file
from edgenas.runs.migration import migrate_event
from edgenas.tasks.registry import load_spec

DEMONSTRATION = Path(__file__).parents[3] / "examples/demonstration.jsonl"
FORMAT_1_SCORE = {"error": 0.25, "loss": 0.7, "images": 98, "effective_images": None, "epochs": 1}


def test_typed_events_serialize_to_their_stored_fields():
    lines = DEMONSTRATION.read_text().splitlines()
    parsed = read_events_file(DEMONSTRATION)
    for event, line in zip(parsed, lines, strict=True):
        serialized, stored = event.to_json(), migrate_event(json.loads(line))
        assert serialized.pop("score", {}).items() >= stored.pop("score", {}).items()
        assert serialized == stored
    epoch_types = {type(event) for event in parsed if event.event == "epoch"}
    assert epoch_types == {events.EpochEvent, events.SupernetEpochEvent}


def test_every_concrete_event_class_is_in_the_union():
    concrete_types = {
        value
        for value in vars(events).values()
        if isinstance(value, type)
        and issubclass(value, events.Event)
        and value.model_fields["event"].annotation is not str
    }
    assert concrete_types == set(events._EVENT_TYPES.values())


@pytest.mark.parametrize(
    "stored",
    [{"event": "unknown"}, {"event": "winner"}, {"event": "winner", "id": 0, "typo": 1}, [], 1],
)
def test_parse_event_rejects_unknown_kinds_and_missing_or_unknown_fields(stored):
    with pytest.raises(ValidationError):
        events.parse_event(stored)


def test_format_1_score_gets_a_binomial_standard_error_and_ranks_by_loss():
    stored = {"event": "discarded", "id": 0, "score": FORMAT_1_SCORE}
    score = events.parse_event(migrate_event(stored)).score
    assert score.standard_error == pytest.approx((0.255 * 0.745 / 98) ** 0.5)
    assert score.ranking_key == 0.7


def test_start_event_with_a_task_key_resolves_by_name():
    start = read_events_file(DEMONSTRATION)[0]
    assert load_spec(start).class_count == 10
    named = start.model_copy(update={"task": {"name": "classification", "class_count": 3}})
    assert load_spec(named).class_count == 3
    with pytest.raises(EdgenasError, match="'tracking' is unknown"):
        load_spec(start.model_copy(update={"task": {"name": "tracking"}}))


def test_invalid_event_in_the_last_line_is_reported_and_not_truncated(tmp_path):
    path = tmp_path / "events.jsonl"
    content = '{"event": "explored"}\n{"event": "winner", "id": "first"}\n'
    path.write_text(content)
    EventLog(path).truncate_partial_line()
    with pytest.raises(EdgenasError, match=r"Line 2 of .* winner\.id"):
        EventLog(path).read()
    assert path.read_text() == content
