import pytest

from edgenas.core.errors import EdgenasError
from edgenas.runs.event_log import EventLog
from edgenas.runs.events import ExploredEvent, FinishedEvent

COMPLETE_LINE = b'{"event": "explored"}\n'


@pytest.mark.parametrize(
    "partial_line", [b'{"event": "cand', b"\0" * 99, b'\0\0\0\0"id": 2}\n', b"7\n"]
)
def test_partial_last_line_is_ignored_and_truncated(tmp_path, partial_line):
    path = tmp_path / "events.jsonl"
    path.write_bytes(COMPLETE_LINE + partial_line)
    log = EventLog(path)
    assert log.read() == [ExploredEvent()]
    log.truncate_partial_line()
    assert path.read_bytes() == COMPLETE_LINE
    log.append(FinishedEvent())
    assert log.read() == [ExploredEvent(), FinishedEvent()]


def test_damaged_line_before_the_last_is_reported_and_not_truncated(tmp_path):
    path, content = tmp_path / "events.jsonl", COMPLETE_LINE + b"\0\n" + COMPLETE_LINE
    path.write_bytes(content)
    EventLog(path).truncate_partial_line()
    with pytest.raises(EdgenasError, match=r"Line 2 of .* is damaged"):
        EventLog(path).read()
    assert path.read_bytes() == content
