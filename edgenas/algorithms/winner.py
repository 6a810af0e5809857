"""The rule that selects a search's winner."""

import math
from collections.abc import Callable, Sequence

from edgenas.core.records import Candidate


def select_winner(
    candidates: Sequence[Candidate],
    budget_ms: float,
    get_latency_ms: Callable[[Candidate], float],
) -> Candidate | None:
    """Return the winner, or None if no candidate has a finite latency within `budget_ms`.

    Candidates within one standard error of the lowest error are tied. The lowest ranking key breaks
    the tie or, with an infinite budget, the lowest latency.
    """
    feasible = [
        candidate
        for candidate in candidates
        if (latency_ms := get_latency_ms(candidate)) <= budget_ms and math.isfinite(latency_ms)
    ]
    if not feasible:
        return None
    best = min((candidate.score for candidate in feasible), key=lambda score: score.error)
    max_error = best.error + best.standard_error
    tied = [candidate for candidate in feasible if candidate.score.error <= max_error]
    if math.isinf(budget_ms):
        return min(tied, key=get_latency_ms)
    return min(tied, key=lambda candidate: candidate.score.ranking_key)
