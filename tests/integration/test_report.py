"""`write_report` on real runs and on event logs. tests/e2e/test_page.py opens the page."""

import shutil
from pathlib import Path

import numpy as np
import plotly.graph_objects
import pytest

import edgenas
from edgenas.report.html.charts import LAYOUT_TEMPLATE
from edgenas.runs.directory import RunDirectory
from edgenas.tasks.classification.reporter import build_confusion_matrix
from tests.support.reports import (
    DEMONSTRATION_PATH,
    extract_figures,
    read_stored_events,
    write_stored_events,
)


@pytest.fixture
def run_directory(finished_run, tmp_path):
    return shutil.copytree(finished_run.path, tmp_path / "run")


@pytest.mark.slow
def test_figures_use_only_valid_plotly_properties(finished_run, tmp_path):
    replay_path = edgenas.write_report(DEMONSTRATION_PATH, out=tmp_path / "replay.html")
    figures = extract_figures(finished_run.report_path.read_text() + replay_path.read_text())
    assert len(figures) > 10
    for figure in [*figures, {"layout": LAYOUT_TEMPLATE}]:
        plotly.graph_objects.Figure(figure)  # raises on an unknown property


@pytest.mark.slow
def test_confusion_matrix_agrees_with_validation_score(finished_run):
    (trained,) = read_stored_events(finished_run.path, "trained")
    counts = np.array(build_confusion_matrix(trained["confusion"], ["a", "b", "c"], "").counts)
    assert counts.sum() == trained["score"]["images"]
    mean_recall = np.mean(counts.diagonal() / counts.sum(axis=1))
    assert mean_recall == pytest.approx(1 - trained["score"]["error"])


@pytest.mark.slow
def test_page_shows_export_until_weights_are_trained_further(run_directory):
    run = edgenas.open_run(run_directory)
    edgenas.export(run, quiet=True)
    assert "Test accuracy in fp32" in run.report_path.read_text()
    edgenas.train(run, epochs=1, quiet=True)
    page = run.report_path.read_text()
    assert "Test accuracy in fp32" not in page
    first_traces = [figure["data"][0] for figure in extract_figures(page)]
    (usage,) = (trace for trace in first_traces if trace.get("name") == "In use")
    assert usage["x"] == sorted(usage["x"])


@pytest.mark.slow
def test_page_reports_unfinished_search_after_later_training(run_directory):
    events = [event for event in read_stored_events(run_directory) if event["event"] != "finished"]
    write_stored_events(run_directory / "events.jsonl", events)
    page = edgenas.train(run_directory, epochs=1, quiet=True).report_path.read_text()
    assert "The search has not finished" in page
    assert f"<code>edgenas search --resume {run_directory}" in page


@pytest.mark.slow
def test_scatter_plot_omits_untimed_teacher(finished_run, run_directory):
    teacher = read_stored_events(run_directory, "candidate")[0] | {"id": 9, "latency": None}
    del teacher["genotype"]
    plan = {"event": "teaching", "contenders": [], "seconds": None, "timed": False}
    events = [*read_stored_events(run_directory), plan, teacher, {"event": "teacher", "id": 9}]
    write_stored_events(run_directory / "events.jsonl", events)
    page = edgenas.write_report(run_directory).read_text()
    assert '<th scope="row">Teacher' in page
    traces = extract_figures(page)[0]["data"]
    plotted_ids = [candidate_id for trace in traces for candidate_id in trace.get("customdata", [])]
    assert sorted(plotted_ids) == [candidate.id for candidate in finished_run.candidates]


@pytest.mark.slow
def test_write_report_reads_locked_run(run_directory):
    page_path = run_directory / "report.html"
    page_path.unlink()
    with RunDirectory(run_directory).lock():
        assert edgenas.write_report(run_directory) == page_path
    assert extract_figures(page_path.read_text())


def test_write_report_accepts_log_with_bom_and_crlf(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    expected = edgenas.write_report(DEMONSTRATION_PATH).read_bytes()
    text = DEMONSTRATION_PATH.read_text().rstrip().replace("\n", "\r\n")
    Path(DEMONSTRATION_PATH.name).write_bytes(text.encode("utf-8-sig"))
    assert edgenas.write_report(DEMONSTRATION_PATH.name) == Path("demonstration.report.html")
    assert Path("demonstration.report.html").read_bytes() == expected


@pytest.mark.parametrize(
    ("content", "out", "message"),
    [
        ("", None, "neither a run directory nor an event log"),
        ("a,b\n1,2\n", None, "Line 1 of .* not an event"),
        ('{"event": "start"}\n', None, "Line 1 of .*conditions: Field required"),
        ("unchanged", "events.jsonl", "--out .*html"),
        ("unchanged", "absent/page.html", "directory absent"),
    ],
)
def test_write_report_rejects_invalid_input_without_writing(
    tmp_path, monkeypatch, content, out, message
):
    monkeypatch.chdir(tmp_path)
    Path("events.jsonl").write_text(content)
    with pytest.raises(edgenas.EdgenasError, match=message):
        edgenas.write_report("events.jsonl", out=out)
    assert [path.read_text() for path in tmp_path.iterdir()] == [content]


def test_write_report_rejects_log_with_missing_events(tmp_path):
    events = read_stored_events(DEMONSTRATION_PATH, "start", "finalist", "winner")
    log_path = write_stored_events(tmp_path / "events.jsonl", events)
    with pytest.raises(edgenas.EdgenasError):
        edgenas.write_report(log_path, out=tmp_path / "page.html")
    assert list(tmp_path.iterdir()) == [log_path]
