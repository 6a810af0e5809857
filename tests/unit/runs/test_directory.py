import json

import pytest

from edgenas.core.errors import EdgenasError
from edgenas.runs.directory import HEADER_NAME, RUN_FORMAT, RunDirectory


def write_header(path, created, run_format=RUN_FORMAT):
    path.mkdir()
    (path / HEADER_NAME).write_text(json.dumps({"format": run_format, "created": created}))


@pytest.mark.parametrize("damaged_header", ["{", "[]", '{"format": 1}'])
def test_find_skips_a_damaged_header_with_a_warning(tmp_path, monkeypatch, capsys, damaged_header):
    monkeypatch.chdir(tmp_path)
    write_header(tmp_path / "intact", "2026-01-01")
    write_header(tmp_path / "damaged", "2026-01-02")
    (tmp_path / "damaged" / HEADER_NAME).write_text(damaged_header)
    assert RunDirectory.find(None).path.name == "intact"
    assert "damaged" in capsys.readouterr().err


def test_find_refuses_a_newer_format_only_if_that_run_is_the_latest(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_header(tmp_path / "future", "2026-01-02", RUN_FORMAT + 1)
    with pytest.raises(EdgenasError, match="A newer edgenas"):
        RunDirectory.find(None)
    write_header(tmp_path / "current", "2026-01-03")
    assert RunDirectory.find(None).path.name == "current"


def test_a_bundle_is_reported_as_a_bundle(tmp_path):
    (tmp_path / "bundle.json").write_text("{}")
    with pytest.raises(EdgenasError, match=r"is a bundle\. Pass the run"):
        RunDirectory(tmp_path)
