"""Assembles the sections of each command's report from the shared ones and the task's."""

from edgenas.core.records import JsonObject
from edgenas.core.sections import Matrix, Section
from edgenas.report.export_tables import build_export_sections, list_cost_rows
from edgenas.report.run_tables import (
    build_front_section,
    build_memory_section,
    build_search_section,
)
from edgenas.report.summary import summarize_memory, summarize_run
from edgenas.runs.state import RunState
from edgenas.tasks import registry
from edgenas.tasks.reporter import TaskReporter
from edgenas.tasks.spec import TaskSpec


def build_run_sections(state: RunState) -> list[Section | Matrix]:
    """Return what `search`, `train` and `report` print about a run, finished or not."""
    sections: list[Section | Matrix] = []
    if state.start is None:
        sections.append(Section("Front", [], note="No network has been trained yet."))
    else:
        reporter = registry.create_reporter(registry.load_spec(state.start))
        sections += _build_search_sections(summarize_run(state), reporter)
        if state.winner_id is not None:
            details = state.validation_details[state.winner_id]
            sections += reporter.build_model_sections(state.get_candidate(), details, state.start)
    if memory := summarize_memory(state):
        sections.append(build_memory_section(memory))
    return sections


def build_bundle_sections(report: JsonObject, spec: TaskSpec) -> list[Section | Matrix]:
    """Return a bundle's report.json as the sections that `export` prints and report.md holds."""
    reporter = registry.create_reporter(spec)
    sections = build_export_sections(report, reporter)
    if "search" in report:  # not in every report of format 1
        sections += _build_search_sections(report, reporter)
    if report["memory"]:
        sections.append(build_memory_section(report["memory"], report["export_memory"]))
    return sections


def build_measurement_section(data: JsonObject) -> Section:
    """Return the table for the result of `measure`."""
    return Section("Measurement", list_cost_rows(data))


def _build_search_sections(summary: JsonObject, reporter: TaskReporter) -> list[Section]:
    sections = []
    # A run that trains one network without timing it has no front.
    if summary["front"] or summary["search"]["space"]:
        sections.append(build_front_section(summary, reporter))
    search_section = build_search_section(summary, reporter.metric)
    if search_section.rows:
        sections.append(search_section)
    return sections
