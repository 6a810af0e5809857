"""Opens report.html in a browser, and compares it with the stored events."""

import json
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
from playwright.sync_api import expect
from pymoo.indicators.hv import HV
from sklearn.metrics import confusion_matrix

import edgenas
from tests.support.browser import (
    get_marker_positions,
    get_table_rows,
    get_traces,
    launch_browser,
    open_page,
)
from tests.support.datasets import COLORS, write_class_images
from tests.support.latency import simulate_device
from tests.support.memory import GIB
from tests.support.reports import (
    DEMONSTRATION_PATH,
    LATENCY,
    create_captioner_events,
    read_stored_events,
    write_stored_events,
)
from tests.support.runs import QUICK_SEARCH

pytestmark = pytest.mark.slow

MARKUP_NAMES = ["<img src=x onerror=alert(1)>", "<!--<script>", "{{ 7 * 7 }} & `$(id)` é"]
EDGE_WIDTH = 13


@pytest.fixture(scope="module")
def browser():
    with launch_browser() as chromium:
        yield chromium


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A search with markup in its names, two overlapping classes, and exports at two precisions."""
    directory = tmp_path_factory.mktemp("page")
    colors = [COLORS["red"], (198, 41, 41), COLORS["blue"]]
    classes = dict(zip(MARKUP_NAMES, colors, strict=True))
    data = write_class_images(directory / "data", 80, classes=classes)
    with pytest.MonkeyPatch.context() as monkeypatch:
        simulate_device(monkeypatch)
        options = QUICK_SEARCH | {"evaluations": 10, "latency_budget": 0.5}
        search_run = edgenas.search(data=data, out=directory / "<b>'s run", **options)
        edgenas.export(search_run, precision="int8", allow_accuracy_drop=True, quiet=True)
        edgenas.export(search_run, quiet=True)
    return search_run


@pytest.fixture(scope="module")
def page(browser, run):
    with open_page(browser, run.report_path) as page:
        yield page


@pytest.fixture(scope="module")
def replay_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("replay") / "page.html"
    return edgenas.write_report(DEMONSTRATION_PATH, out=path)


@pytest.fixture(scope="module")
def replay_page(browser, replay_path):
    with open_page(browser, replay_path) as page:
        yield page


@pytest.fixture(scope="module")
def supernet_epochs():
    return [event for event in read_stored_events(DEMONSTRATION_PATH) if "phase" in event]


def write_page(events, directory):
    log_path = write_stored_events(directory / "events.jsonl", events)
    return edgenas.write_report(log_path, out=directory / "page.html")


def assert_positions_close(positions, expected):
    """Assert that each position matches an expected one to within about a pixel."""
    positions, expected = np.array(positions), np.array(expected)
    assert positions.shape == expected.shape
    for position in positions:
        assert np.isclose(expected, position, rtol=2e-3).all(axis=1).any()


def list_non_winners(run):
    return [candidate for candidate in run.candidates if candidate != run.winner]


def test_overview_shows_exported_winner_first(page, run):
    winner, report = run.winner, read_stored_events(run.path, "export")[-1]["report"]
    values = page.locator("#overview .value").all_inner_texts()
    assert values[:2] == [f"{report['test_accuracy']:.1%}", f"{report['latency_ms']['p50']:.3g} ms"]
    text = page.inner_text("#overview")
    for expected in (f"{winner.macs:,}", f"{winner.params:,}", "0.5 ms budget", report["device"]):
        assert expected in text
    assert page.locator("#export-winner").bounding_box()["y"] < 500


def test_scatter_plots_position_every_candidate(page, run):
    def get_position(candidate):
        return candidate.latency.p50, 1 - candidate.score.error

    page.check("[value=pareto]")
    positions, others = get_marker_positions(page, "pareto"), list_non_winners(run)
    assert_positions_close(positions["Estimate"], list(map(get_position, others)))
    assert_positions_close(positions["Winner"], [get_position(run.winner)])
    assert page.evaluate("findElement('#pareto .plot').layout.shapes[0].x0") == 0.5

    page.check("[value=macs]")
    expect(page.locator("#pareto")).to_be_hidden()
    expect(page.locator("#macs .annotation")).to_be_visible()
    expected = [(candidate.latency.p50, candidate.macs) for candidate in others]
    assert_positions_close(get_marker_positions(page, "macs")["Estimate"], expected)
    page.check("[value=pareto]")


def test_marker_click_selects_candidate(page, run):
    fastest = min(list_non_winners(run), key=lambda candidate: candidate.latency.p50)
    page.check("[value=pareto]")
    page.locator("#pareto").scroll_into_view_if_needed()
    markers = page.locator("#pareto .scatterlayer .point").all()[:-1]
    box = min((marker.bounding_box() for marker in markers), key=lambda box: box["x"])
    page.mouse.move(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)
    expect(page.locator("#pareto .hovertext")).to_contain_text(f"Candidate {fastest.id}")
    page.mouse.down()
    page.mouse.up()

    expect(page.locator("#selected h3")).to_have_text(f"Candidate {fastest.id}")
    assert page.inner_text("#selected .network") == fastest.summary
    assert "an estimate" in page.inner_text("#selected .properties")
    assert page.locator(".stages b").all_inner_texts() == [stage.name for stage in fastest.stages]
    fractions = page.locator(".stages .bar").evaluate_all(
        "bars => bars.map(bar => +bar.style.getPropertyValue('--fraction'))"
    )
    expected = [stage.macs / fastest.macs for stage in fastest.stages]
    assert fractions == pytest.approx(expected, abs=1e-3)
    command = shlex.split(page.inner_text("#export-selected code"))
    assert command == ["edgenas", "export", str(run.path), "--candidate", str(fastest.id)]


def test_keyboard_selects_every_candidate(page, run):
    page.focus("#candidate")
    page.keyboard.press("Home")
    summaries = []
    for _ in run.candidates:
        summaries.append(page.inner_text("#selected .network"))
        page.keyboard.press("ArrowDown")
    by_latency = sorted(run.candidates, key=lambda candidate: candidate.latency.p50)
    assert summaries == [candidate.summary for candidate in by_latency]
    page.focus(f"[data-candidate='{run.winner.id}']")
    page.keyboard.press("Enter")
    expect(page.locator("#pareto .annotation-text")).to_have_text(str(run.winner.id))


def test_belief_charts_match_events(page, run):
    snapshots = read_stored_events(run.path, "beliefs")
    for source in snapshots[0]["shares"]:
        fractions = get_traces(page, "proposals")[source.capitalize()]["y"]
        assert fractions == [snapshot["shares"][source] for snapshot in snapshots]
    sources = [event["source"] for event in read_stored_events(run.path, "candidate")]
    rows = get_table_rows(page, "#search")
    assert [int(row[1]) for row in rows] == [sources.count(row[0].lower()) for row in rows]
    assert all(int(successes) <= int(trained) for _, trained, successes, _ in rows)
    norms = get_traces(page, "norms")[None]
    assert norms["z"][0] == [max(snapshot["norms"][norms["y"][0]]) for snapshot in snapshots]
    max_errors = [snapshot["error_interval"][1] for snapshot in snapshots]
    assert get_traces(page, "intervals")["Maximum error"]["y"] == max_errors
    expected = [
        (event["latency"]["p50"], event["predicted_ms"])
        for event in read_stored_events(run.path, "probe", "finalist")
        if event["predicted_ms"]
    ]
    assert_positions_close(get_marker_positions(page, "prediction")["Network"], expected)


def test_hypervolume_matches_pymoo(page, run):
    objectives = [
        (event["score"]["error"], np.log(event["latency"]["p50"]))
        for event in read_stored_events(run.path, "candidate")
    ]
    scaled = (objectives - np.min(objectives, axis=0)) / np.ptp(objectives, axis=0)
    indicator = HV(ref_point=[1.1, 1.1])
    expected = [indicator(scaled[: index + 1]) / 1.21 for index in range(len(objectives))]
    assert get_traces(page, "hypervolume")["Hypervolume"]["y"] == pytest.approx(expected, abs=1e-4)


def test_model_section_matches_bundle_predictions(page, run):
    dataset = json.loads((run.path / "dataset.json").read_text())
    paths = [Path(dataset["root"], path) for path in dataset["test"]["paths"]]
    predictions = [result["label"] for result in edgenas.predict(run.path / "bundle", *paths)]
    labels = [path.parent.name for path in paths]
    expected = confusion_matrix(labels, predictions, labels=dataset["classes"])
    rows = get_table_rows(page, ".matrix")
    assert [row[0] for row in rows] == dataset["classes"] == sorted(MARKUP_NAMES)
    assert [list(map(int, row[1:-1])) for row in rows] == expected.tolist()

    reports = [event["report"] for event in read_stored_events(run.path, "export")]
    assert [[row[0], *row[2:4]] for row in get_table_rows(page, "#models .columns")] == [
        [
            report["precision"],
            f"{report['test_accuracy']:.2%}",
            f"{report['latency_ms']['p50']:.3g}",
        ]
        for report in reports
    ]
    curve = get_traces(page, f"loss-{run.winner.id}")["Validation"]
    assert curve["y"] == [event["val_loss"] for event in read_stored_events(run.path, "epoch")]
    assert curve["x"][-1] == pytest.approx(run.winner.score.epochs)


def test_page_escapes_markup_in_names(page):
    assert page.title().startswith("<b>'s run")
    assert page.locator("main img, header b b").count() == 0


def test_memory_chart_shows_usage_and_plan_changes(browser, run, tmp_path):
    events = read_stored_events(run.path)
    change = next(event for event in events if event["event"] == "plan")
    change["reason"] = '<a href="https://example.com">memory ran out</a>'
    usages = [event["memory"] for event in events if event.get("memory")]
    with open_page(browser, write_page(events, tmp_path)) as page:
        by_name = get_traces(page, "usage")
        assert by_name["In use"]["y"] == [usage["used_bytes"] / GIB for usage in usages]
        assert by_name["Budget"]["y"][0] == usages[0]["budget_bytes"] / GIB
        assert len(get_marker_positions(page, "usage")["Plan change"]) == 1
        page.evaluate(
            """curveNumber =>
                Plotly.Fx.hover(findElement("#usage .plot"), [{ curveNumber, pointNumber: 0 }])""",
            len(by_name) - 1,
        )
        expect(page.locator("#usage .hovertext")).to_contain_text(change["reason"])


def test_scatter_plot_marks_predicted_latency(browser, run, tmp_path):
    finalist_ids = {event["id"] for event in read_stored_events(run.path, "finalist")}
    candidates = read_stored_events(run.path, "candidate")
    unbuilt = [event for event in candidates if event["id"] not in finalist_ids][-1]
    events = read_stored_events(run.path)
    for event in events:
        if event.get("genotype") == unbuilt["genotype"] and "latency" in event:
            event["latency"] = None
            if event["event"] == "probe":
                event |= {"event": "estimate", "predicted_ms": 0.321}
    with open_page(browser, write_page(events, tmp_path)) as page:
        ((latency_ms, _),) = get_marker_positions(page, "pareto")["Estimate, never built"]
        assert latency_ms == pytest.approx(0.321, rel=2e-3)
        page.select_option("#candidate", str(unbuilt["id"]))
        assert "0.321 ms, an estimate" in page.inner_text("#selected")


def test_scatter_plot_positions_and_selects_many_candidates(browser, run, tmp_path):
    events, rng = read_stored_events(run.path), np.random.default_rng(0)
    template = next(event for event in events if event["event"] == "candidate")
    points = [*zip(rng.lognormal(-3, 1, 400), rng.uniform(0.3, 0.6, 400), strict=True), (50, 0.1)]
    for candidate_id, (latency_ms, accuracy) in enumerate(points, 100):
        latency = template["latency"] | {"p50": latency_ms}
        score = template["score"] | {"error": 1 - accuracy}
        events.append(template | {"id": candidate_id, "latency": latency, "score": score})
    with open_page(browser, write_page(events, tmp_path)) as page:
        plot = page.locator("#pareto .plot")
        plot.scroll_into_view_if_needed()
        expected_px = plot.evaluate(
            """({ _fullLayout: { xaxis, yaxis } }, points) => points.map(([x, y]) =>
                [xaxis._offset + xaxis.d2p(x), yaxis._offset + yaxis.d2p(y)])""",
            points,
        )
        path = plot.locator(".shapelayer [d$=Z]").last.get_attribute("d")
        dots_px = np.array(re.findall(r"M([\d.]+),([\d.]+)Z", path), float)
        box = plot.bounding_box()
        assert (np.array(expected_px) < [box["width"], box["height"]]).all()
        np.testing.assert_allclose(dots_px[-len(points) :], expected_px, atol=0.1)
        plot.click(position=dict(zip("xy", expected_px[-1], strict=True)), delay=100)
        expect(page.locator("#selected h3")).to_have_text("Candidate 500")


@pytest.mark.parametrize("last_kind", [None, "start", "candidate", "explored", "winner"])
def test_page_renders_unfinished_run(browser, run, tmp_path, last_kind):
    run_directory = shutil.copytree(run.path, tmp_path / "run")
    log_path = run_directory / "events.jsonl"
    lines = log_path.read_text().splitlines(keepends=True)
    kinds = [json.loads(line)["event"] for line in lines]
    line_count = kinds.index(last_kind) + 1 if last_kind else 0
    log_path.write_text("".join(lines[:line_count]) + '{"ev')
    with open_page(browser, edgenas.write_report(run_directory)) as page:
        assert ("no winner" in page.inner_text("h1")) == (last_kind != "winner")
        assert page.inner_text("#resume code") == f"edgenas search --resume {run_directory}"
        assert ("an estimate" in page.inner_text("#overview")) == (last_kind == "winner")


@pytest.mark.parametrize("latency", [None, LATENCY])
def test_page_renders_captioner_on_narrow_viewport(browser, tmp_path, latency):
    events = create_captioner_events(latency=latency)
    with open_page(browser, write_page(events, tmp_path), width=360) as page:
        assert get_traces(page, "bleu4-0")["Validation"]["y"] == [25.0]
        assert page.locator(".stages b").all_inner_texts() == ["stem"]
        assert ["a <b>square</b>", "a | square"] in get_table_rows(page, "#models")
        assert ("Median latency" in page.inner_text("#overview")) == (latency is not None)
        assert page.evaluate("document.documentElement.scrollWidth") == 360


@pytest.mark.parametrize("index", [0, 5, 6, 33, 64])
def test_replay_scrubber_draws_epoch_mixtures(replay_page, supernet_epochs, index):
    page, epoch = replay_page, supernet_epochs[index]
    page.emulate_media(reduced_motion="reduce")
    page.locator("#scrubber").fill(str(index))
    assert page.inner_text("#frame-title") == f"Epoch {epoch['epoch']}: {epoch['phase']}."
    widths = page.locator("#cells svg").evaluate_all(
        """cells => cells.map(cell => [...cell.querySelectorAll("g")].map(edge =>
            [...edge.children].map(line => parseFloat(getComputedStyle(line).strokeWidth))))"""
    )
    mixtures = np.array([epoch["mixtures"][cell["table"]] for cell in epoch["cells"]], float)
    np.testing.assert_allclose(np.array(widths) / EDGE_WIDTH, np.nan_to_num(mixtures), atol=1e-4)
    assert page.evaluate("findElement('#timeline .plot').layout.shapes[0].x0") == epoch["epoch"]

    page.locator("#cells button").last.click()
    has_weight = [[cell.isdigit() for cell in row[1:]] for row in get_table_rows(page, "#cell")]
    assert has_weight == np.isfinite(mixtures[-1]).tolist()


def test_replay_ends_with_winner_cells(replay_page):
    (derived,) = read_stored_events(DEMONSTRATION_PATH, "derived")
    cells, ops = derived["architecture"]["cells"], replay_page.evaluate("contents.replay.ops")
    replay_page.locator("#scrubber").press("End")
    expect(replay_page.locator("#cells button")).to_have_count(len(cells))
    replay_page.locator("#cells button").last.click()
    rows = get_table_rows(replay_page, "#cell")
    assert {(row[0], ops[row.index("100") - 1]) for row in rows if "100" in row} == {
        (f"{'AB123'[source]} → {1 + index // 2}", op)
        for index, (op, source) in enumerate(cells[-1]["edges"])
    }


def test_replay_plays_and_pauses_by_keyboard(replay_page):
    page = replay_page
    page.focus("#scrubber")
    page.keyboard.press("Home")
    page.keyboard.press("ArrowRight")
    expect(page.locator("#frame-title")).to_contain_text("Epoch 2:")
    page.keyboard.press("Shift+Tab")
    page.keyboard.press("Enter")
    expect(page.locator("#cells button.new").first).to_be_attached(timeout=60_000)
    page.keyboard.press("Enter")
    paused_frame = page.input_value("#scrubber")
    page.wait_for_timeout(700)
    assert (page.input_value("#scrubber"), page.inner_text("#play")) == (paused_frame, "Play")


def test_timeline_shows_two_axes_and_phases(replay_page, supernet_epochs):
    by_name = get_traces(replay_page, "timeline")
    assert by_name["Accuracy"]["y"] == [epoch["val_accuracy"] for epoch in supernet_epochs]
    assert by_name["Training loss"]["y"] == [epoch["train_loss"] for epoch in supernet_epochs]
    assert (by_name["Accuracy"]["yaxis"], by_name["Training loss"].get("yaxis")) == ("y2", None)
    for epoch in supernet_epochs:
        assert epoch["epoch"] in by_name[epoch["phase"].capitalize()]["x"]


def test_page_has_no_horizontal_overflow_on_narrow_viewport(browser, run, replay_path):
    for path in (run.report_path, replay_path):
        with open_page(browser, path, width=360) as page:
            assert page.evaluate("document.documentElement.scrollWidth") == 360
