import re
from pathlib import Path

from edgenas.report.html.page import render_html
from tests.support.reports import (
    LATENCY,
    create_captioner_events,
    create_captioner_report,
    extract_figures,
    parse_events,
)


def render_page(stored_events):
    return render_html(parse_events(stored_events), "run", Path("run")).decode()


def extract_tiles(page):
    return dict(re.findall(r'<dt>(.*?)</dt>\s*<dd class="value">(.*?)</dd>', page))


def test_render_html_accepts_a_run_without_a_start_event():
    page = render_page([{"event": "stopped", "command": 0, "reason": "SIGTERM"}])
    assert "There is no winner yet" in page
    assert "<code>edgenas search --resume run</code>" in page


def test_render_html_shows_an_untimed_winner_without_a_latency():
    page = render_page(create_captioner_events())
    assert extract_tiles(page) == {
        "Validation BLEU-1": "70.0",
        "Validation BLEU-4": "25.0",
        "Encoder&#39;s multiply-adds": "2k",
        "Parameters": "1.5k",
    }
    assert "Timed on" not in page
    assert "a &lt;b&gt;square&lt;/b&gt;" in page
    metric_figure = extract_figures(page)[1]
    assert metric_figure["data"][0]["y"] == [25.0]
    assert metric_figure["layout"]["yaxis"]["autorangeoptions"]["clipmax"] == 100


def test_render_html_compares_a_timed_captioner_with_its_budget():
    page = render_page(create_captioner_events(budget_ms=4.0, latency=LATENCY))
    assert extract_tiles(page)["Median latency"] == "2 ms"
    assert "Per caption: 50% of the 4 ms budget" in page


def test_render_html_shows_an_export_until_its_weights_change():
    events = create_captioner_events()
    report = create_captioner_report() | {"precision": "fp16"}
    events.append({"event": "export", "id": 0, "report": report})
    page = render_page(events)
    tiles = extract_tiles(page)
    assert (tiles["Test BLEU-4 in fp16"], tiles["Median latency, as exported"]) == ("22.5", "4 ms")
    assert "One call of each graph" in page

    _, epoch, trained, *_ = events
    page = render_page([*events, epoch | {"command": 1}, trained | {"command": 1}])
    assert "Test BLEU" not in page
    assert extract_figures(page)[1]["data"][0]["x"] == [2.0, None, 4.0]
    assert "<code>edgenas train --resume run</code>" in page


def test_render_html_shows_the_curves_of_an_unfinished_first_training():
    page = render_page(create_captioner_events()[:2])
    assert "The network is not trained yet" in page
    assert "<code>edgenas caption train --resume run</code>" in page
    assert 'id="bleu4-0"' in page
