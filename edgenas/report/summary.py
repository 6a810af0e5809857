"""Summarizes a run as JSON. report.json stores the summary, and the shared tables render it."""

import statistics
from collections import Counter

from edgenas.core.evaluation import MetricSpec
from edgenas.core.records import Candidate, JsonObject, Score
from edgenas.core.summary import get_candidate_status
from edgenas.runs.events import PlanEvent
from edgenas.runs.state import RunState
from edgenas.tasks import registry


def summarize_run(state: RunState) -> JsonObject:
    """Return the `front`, `baseline`, `teacher`, `memory` and `search` keys of report.json."""
    front, baseline, teacher = [], None, None
    if state.start:
        metric = registry.load_spec(state.start).primary_metric
        front = [_summarize_candidate(member, state, metric) for member in state.compute_front()]
        baseline = _summarize_baseline(state, metric)
        if state.teacher_id is not None:
            teacher = _summarize_candidate(state.candidates[state.teacher_id], state, metric)
    return {
        "front": front,
        "baseline": baseline,
        "teacher": teacher,
        "memory": summarize_memory(state),
        "search": _summarize_search(state),
    }


def summarize_memory(state: RunState) -> JsonObject | None:
    """Return the usage at the run's peak with its memory plans, or None if none was recorded."""
    if state.memory is None:
        return None
    return {
        **state.memory.model_dump(),
        "last_plan": summarize_plan(state.plans[-1]) if state.plans else None,
        "plan_changes": [summarize_plan(event) for event in state.plans if event.reason != "start"],
    }


def summarize_plan(event: PlanEvent) -> JsonObject:
    return {
        "elapsed_s": event.elapsed_s,
        "summary": event.summary,
        "reason": event.reason,
        "batch_size": event.batch_size,
        "plan": event.plan.model_dump(),
    }


def _summarize_search(state: RunState) -> JsonObject:
    start, candidates = state.start, state.candidates.values()
    return {
        "space": start.space if start else None,
        "space_reason": start.space_reason if start else None,
        "overlap": start.overlap if start else None,
        "candidates": len(candidates),
        "probes": state.probe_count,
        "latency_model": _summarize_prediction_errors(state.prediction_errors),
        "infeasible": Counter(event.cause for event in state.infeasible),
        "val_images": max((candidate.score.images for candidate in candidates), default=0),
        "latency_budget_ms": state.latency_budget_ms,
        **(start.conditions.model_dump() if start else {}),
    }


def _summarize_candidate(candidate: Candidate, state: RunState, metric: MetricSpec) -> JsonObject:
    latency = candidate.latency
    return {
        "candidate": candidate.id,
        "winner": candidate.id == state.winner_id,
        "network": candidate.summary,
        "status": get_candidate_status(candidate),
        **_summarize_score(candidate.score, metric),
        "latency_p50_ms": latency.p50 if latency else None,
        "gpu_ms": latency.gpu.compute_ms if latency and latency.gpu else None,
        "params": candidate.params,
        "macs": candidate.macs,
    }


def _summarize_score(score: Score, metric: MetricSpec) -> JsonObject:
    return {metric.validation_key: metric.convert_error(score.error), "epochs": score.epochs}


def _summarize_baseline(state: RunState, metric: MetricSpec) -> JsonObject | None:
    """Return the baseline, with its score and the winner's from before the final training."""
    event = state.baseline
    if event is None or event.id is None or event.score is None or event.winner_score is None:
        return None
    return {
        **_summarize_candidate(state.candidates[event.id], state, metric),
        "at_selection": _summarize_score(event.score, metric),
        "winner_at_selection": _summarize_score(event.winner_score, metric),
    }


def _summarize_prediction_errors(errors: list[float]) -> JsonObject | None:
    if not errors:
        return None
    return {
        "unseen_measurements": len(errors),
        "median_error": statistics.median(map(abs, errors)),
        "share_within_10_percent": statistics.mean(abs(error) <= 0.1 for error in errors),
    }
