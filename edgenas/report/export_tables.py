"""The tables that describe an exported model. They take a bundle's report.json.

Reports of format 1 may lack `candidate`, `status`, `max_batch`, `paced` and `graphs`.
"""

from edgenas.core.formatting import format_epoch_count
from edgenas.core.records import JsonObject
from edgenas.core.sections import Matrix, Row, Section
from edgenas.report.formatting import format_conditions
from edgenas.tasks.reporter import TaskReporter

_BUDGET_RESULTS = {True: "met", False: "MISSED", None: "which applies to the GPU only"}
_TELEMETRY_FORMATS = {"clock_mhz": "GPU at {:.0f} MHz", "celsius": "{:.0f} C", "watts": "{:.1f} W"}


def build_export_sections(report: JsonObject, reporter: TaskReporter) -> list[Section | Matrix]:
    """Return the model's summary, the task's test results, and the costs by graph and stage."""
    sections = [_build_model_section(report, reporter), *reporter.build_export_sections(report)]
    if len(report.get("graphs", ())) > 1:
        sections.append(_build_graph_section(report["graphs"]))
    return [*sections, _build_stage_section(report)]


def list_cost_rows(data: JsonObject) -> list[Row]:
    """Return the latency and size rows of a report.json, or of the result of `measure`."""
    rows = [("Latency", _format_percentiles(data["latency_ms"]))]
    if budget_ms := data.get("latency_budget_ms"):
        rows.append(("Budget", f"{budget_ms:g} ms, {_BUDGET_RESULTS[data['meets_budget']]}"))
    if gpu := data["gpu"]:
        rows.append(("GPU time", f"p50 {gpu['compute_ms']:.4g} ms, excluding the copies"))
        if gpu["energy_mj"]:
            rows.append(("Energy", f"{gpu['energy_mj']:.3g} mJ per inference, back to back"))
    return [
        *rows,
        ("Conditions", format_conditions(data)),
        ("Timing", _describe_timing(data)),
        ("Parameters", f"{data['params']:,}"),
        ("Multiply-adds", "not counted" if data["macs"] is None else f"{data['macs']:,}"),
    ]


def _build_model_section(report: JsonObject, reporter: TaskReporter) -> Section:
    network = report["network"]
    if "candidate" in report:
        network += f" (candidate {report['candidate']})"
    rows = [("Network", network), *reporter.list_export_rows(report)]
    if status := report.get("status"):
        training = "full training" if status == "final" else "search training only"
        epochs = format_epoch_count(report["epochs"])
        rows.append(("Status", f"{status}: {training}, after {epochs}"))
    rows += list_cost_rows(report)
    if paced := report.get("paced"):
        rows.append((f"At {paced['frames_per_s']} frames/s", _describe_paced_latency(paced)))
    check = report["pytorch_check"]
    difference = f"outputs within {check['largest_difference']:.1e} on {check['images']} images"
    rows += [("Input", _describe_input(report)), ("Against PyTorch", difference)]

    artifact = "engine" if report["runtime"] == "tensorrt" else "exported file"
    note = f"Measured on the {artifact}. {reporter.describe_export_costs(report)}".rstrip()
    return Section("Exported model", rows, note=note)


def _build_graph_section(graphs: JsonObject) -> Section:
    rows = [
        (
            name.capitalize(),
            f"{graph['params']:,}",
            f"{graph['macs']:,}",
            *(f"{graph['latency_ms'][percentile]:.4g}" for percentile in ("p50", "p95", "p99")),
        )
        for name, graph in graphs.items()
    ]
    header = ("Graph", "Parameters", "Multiply-adds", "p50, ms", "p95, ms", "p99, ms")
    return Section("One call of each graph", rows, header)


def _build_stage_section(report: JsonObject) -> Section:
    rows = [
        (stage, f"{macs:,}", f"{macs / report['macs']:.1%}")
        for stage, macs in report["macs_by_stage"].items()
    ]
    return Section("Multiply-adds by stage", rows, ("Stage", "Multiply-adds", "Fraction"))


def _describe_input(report: JsonObject) -> str:
    text = f"{'x'.join(map(str, report['input_shape']))} float32, RGB in 0..1"
    max_batch = report.get("max_batch", 1)
    return f"{text}, in batches of up to {max_batch}" if max_batch > 1 else text


def _describe_timing(data: JsonObject) -> str:
    text = f"{data['latency_calls']:,} synchronous batch-1 calls"
    if data["runtime"] == "onnxruntime":
        return f"{text}, corrected for a drift of {data['latency_drift'] - 1:+.1%}"
    text += ", including the copies"
    if gpu := data["gpu"]:
        text += ", as a CUDA graph" if gpu["cuda_graph"] else ", with no CUDA graph"
    return _append_telemetry(text, data["board"])


def _describe_paced_latency(paced: JsonObject) -> str:
    height, width = paced["frame_size"]
    text = f"{_format_percentiles(paced['latency_ms'])}, with resizing from {width}x{height}"
    return _append_telemetry(text, paced["board"])


def _format_percentiles(latency_ms: dict[str, float]) -> str:
    return ", ".join(f"{percentile} {value:.4g} ms" for percentile, value in latency_ms.items())


def _append_telemetry(text: str, board: JsonObject | None) -> str:
    readings = [
        template.format(board[name])
        for name, template in _TELEMETRY_FORMATS.items()
        if board and board[name]
    ]
    return f"{text}; {', '.join(readings)}" if readings else text
