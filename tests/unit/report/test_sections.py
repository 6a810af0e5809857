from edgenas.report.sections import build_bundle_sections, build_run_sections
from edgenas.runs.state import RunState
from edgenas.tasks import registry
from tests.support.reports import (
    LATENCY,
    create_captioner_events,
    create_captioner_report,
    create_state,
)


def test_build_run_sections_has_no_front_for_an_untimed_network():
    sections = build_run_sections(create_state(create_captioner_events()))
    assert [section.title for section in sections] == [
        "Captioner",
        "BLEU on 15 validation images",
        "Sample validation captions",
        "Memory",
    ]


def test_build_run_sections_labels_the_front_with_the_task_metric():
    state = create_state(create_captioner_events(budget_ms=1.5, latency=LATENCY))
    front = build_run_sections(state)[0]
    row = dict(zip(front.header, front.rows[0], strict=True))
    assert (row["ID"], row["BLEU-4"], row["ms"]) == ("0*", "25.0", "2 (over)")


def test_build_run_sections_accepts_a_run_without_a_start_event():
    (section,) = build_run_sections(RunState())
    assert not section.rows


def test_build_bundle_sections_accepts_a_format_1_report_without_the_shared_keys():
    spec = registry.load_spec(create_state(create_captioner_events()).start)
    model, bleu, graphs, stages, memory = build_bundle_sections(create_captioner_report(), spec)
    assert dict(model.rows)["Captions"] == "17 of 18 are the same as PyTorch's"
    assert "4.0 decoder calls" in model.note
    assert bleu.title == "Test BLEU on 18 images, excluding 2 unreadable"
    assert [row[-1] for row in bleu.rows] == ["22.5", "23.5"]
    assert [row[0] for row in graphs.rows] == ["Encoder", "Decoder"]
    assert stages.rows[-1] == ("decoder", "8,000", "80.0%")
    assert "Peak in export" in dict(memory.rows)
