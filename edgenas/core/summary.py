"""Records as the fields of report.json."""

from edgenas.core.records import Candidate, JsonObject, Latency, MeasurementConditions


def get_candidate_status(candidate: Candidate) -> str:
    return "final" if candidate.final else "estimated"


def get_percentiles(latency: Latency) -> dict[str, float]:
    return latency.model_dump(include={"p50", "p95", "p99"})


def summarize_latency(latency: Latency, conditions: MeasurementConditions) -> JsonObject:
    return {
        "latency_ms": get_percentiles(latency),
        "latency_calls": latency.calls,
        "latency_drift": latency.drift,
        **latency.model_dump(include={"gpu", "board"}),
        **conditions.model_dump(),
    }
