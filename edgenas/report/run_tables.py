"""The tables that every task's run has. They take the JSON of `summarize_run`."""

from edgenas.core.evaluation import MetricSpec
from edgenas.core.formatting import (
    capitalize_label,
    format_count,
    format_epoch_count,
    format_epochs,
    format_short_count,
)
from edgenas.core.records import JsonObject
from edgenas.core.sections import Section
from edgenas.core.units import format_bytes
from edgenas.report.formatting import describe_plan, describe_plan_change, format_conditions
from edgenas.tasks.reporter import TaskReporter

_MAX_PLAN_CHANGES = 10
_INFEASIBLE_CAUSES = {
    "memory": "did not fit in memory",
    "divergence": "diverged",
    "build": "failed to build",
}


def build_front_section(summary: JsonObject, reporter: TaskReporter) -> Section:
    """Return the Pareto front, with the search's counts in its note."""
    front, metric = summary["front"], reporter.metric
    budget_ms = summary["search"]["latency_budget_ms"]
    has_gpu_time = any(member["gpu_ms"] for member in front)
    rows = []
    for member in front:
        latency_ms = member["latency_p50_ms"]
        is_over_budget = budget_ms and latency_ms > budget_ms
        row = (
            f"{member['candidate']}*" if member["winner"] else str(member["candidate"]),
            format(member[metric.validation_key], metric.number_format),
            member["status"],
            format_epochs(member["epochs"]),
            f"{latency_ms:.3g} (over)" if is_over_budget else f"{latency_ms:.3g}",
            *([f"{member['gpu_ms']:.3g}"] if has_gpu_time else []),
            format_short_count(member["macs"]),
            member["network"],
        )
        rows.append(row)
    latency_columns = ("ms", "GPU ms") if has_gpu_time else ("ms",)
    metric_column = capitalize_label(metric.label)
    header = ("ID", metric_column, "Status", "Epochs", *latency_columns, "MACs", "Network")
    title = f"Front, for a budget of {budget_ms:.4g} ms" if budget_ms else "Front"
    return Section(title, rows, header, _describe_front(summary, reporter))


def build_search_section(summary: JsonObject, metric: MetricSpec) -> Section:
    """Return the space, baseline, teacher and split overlap. The table may have no rows."""
    search, rows = summary["search"], []
    space = search["space"] or ""
    if search["space_reason"]:
        rows.append(("Space", f"{space.partition(':')[0]}, because {search['space_reason']}"))
    if summary["baseline"]:
        rows.append(("Baseline", _describe_baseline(summary["baseline"], metric)))
    elif space.startswith("timm") and any(member["winner"] for member in summary["front"]):
        rows.append(("Baseline", "no unmodified backbone meets the budget"))
    if teacher := summary["teacher"]:
        text = f"{_describe_network(teacher)}: {_describe_score(teacher, metric)}"
        rows.append(("Teacher", text))
    for split, count in (search["overlap"] or {}).items():
        images = format_count(count, f"{split} image")
        rows.append(("Overlap", f"{images} with a near-duplicate in another split"))
    return Section("Search", rows)


def build_memory_section(memory: JsonObject, export_memory: JsonObject | None = None) -> Section:
    """Return the peaks and the latest plan changes. `memory` is from `summarize_memory`."""
    rows = [("Peak", _describe_peak(memory))]
    if export_memory:
        rows.append(("Peak in export", _describe_peak(export_memory)))
    if memory["last_plan"]:
        rows.append(("Last plan", describe_plan(memory["last_plan"])))
    changes = memory["plan_changes"]
    rows += [
        (f"At {change['elapsed_s']:.0f} s", describe_plan_change(change))
        for change in changes[-_MAX_PLAN_CHANGES:]
    ]
    omitted_count = len(changes) - _MAX_PLAN_CHANGES
    if omitted_count <= 0:
        return Section("Memory", rows)
    note = f"The event log has {format_count(omitted_count, 'earlier change')}."
    return Section("Memory", rows, note=note)


def _describe_front(summary: JsonObject, reporter: TaskReporter) -> str:
    front, search, sentences = summary["front"], summary["search"], []
    if any(member["winner"] for member in front):
        sentences.append("* marks the winner.")
    if front:
        sentences += [
            reporter.metric_note,
            f"Scores are on {format_count(search['val_images'], 'validation image')}.",
            f"Latency is {reporter.latency_definition} ({format_conditions(search)}).",
        ]
    if any(member["status"] != "final" for member in front):
        sentences.append(
            "An estimated score comes from a short training and usually rises in a final training, "
            "so a final network never removes another from the front."
        )
    counts = [
        f"Networks trained: {search['candidates']}",
        f"timed: {search['probes'] or len(front)}",
        *(f"{_INFEASIBLE_CAUSES[cause]}: {count}" for cause, count in search["infeasible"].items()),
    ]
    sentences.append(f"{'; '.join(counts)}.")
    if errors := search["latency_model"]:
        sentences.append(
            f"On {format_count(errors['unseen_measurements'], 'unseen measurement')}, the latency "
            f"model's median error was {errors['median_error']:.1%}, and "
            f"{errors['share_within_10_percent']:.0%} of its predictions were within 10%."
        )
    return " ".join(filter(None, sentences))


def _describe_baseline(baseline: JsonObject, metric: MetricSpec) -> str:
    score, winner_score = baseline["at_selection"], baseline["winner_at_selection"]
    text = f"{_describe_network(baseline)}: {_describe_score(score, metric)}"
    if baseline["winner"]:
        return f"{text}; it is the winner"
    text += f"; the winner then had {_describe_score(winner_score, metric)}"
    if score[metric.validation_key] > winner_score[metric.validation_key]:
        text += ", which is within one standard error and counts as a tie"
    return text


def _describe_network(candidate: JsonObject) -> str:
    latency_ms = candidate["latency_p50_ms"]
    latency = f", {latency_ms:.3g} ms" if latency_ms else ""
    return f"{candidate['network']} (candidate {candidate['candidate']}{latency})"


def _describe_score(score: JsonObject, metric: MetricSpec) -> str:
    value = format(score[metric.validation_key], metric.number_format)
    return f"{value} after {format_epoch_count(score['epochs'])}"


def _describe_peak(usage: JsonObject) -> str:
    peak, budget = format_bytes(usage["peak_bytes"]), format_bytes(usage["budget_bytes"])
    return f"{peak} of {usage['kind']}, for a budget of {budget}"
