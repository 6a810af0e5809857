"""The public function that runs CA-NAS on a user-defined search space."""

import math
import operator
from collections.abc import Callable, Iterable, Sequence

from edgenas.algorithms.cultural.acceptance import find_pareto_front
from edgenas.algorithms.cultural.problem import Individual, Problem
from edgenas.algorithms.cultural.search import CulturalSearch
from edgenas.core.records import Gene, Genotype

Objective = Callable[[Genotype], float | None]

MAX_CHOICES = 100_000
_MAX_UNORDERED_CHOICES = 32
_MAX_CONSECUTIVE_INFEASIBLE = 5_000


def cultural_search(
    choices: Iterable[int],
    *,
    error: Objective,
    latency_ms: Objective,
    evaluations: int,
    latency_probes: int = 0,
    latency_budget_ms: float | None = None,
    describe: Callable[[Genotype], Sequence[float]] | None = None,
    seed: int | None = None,
) -> list[Individual]:
    """Minimize error and latency over tuples of ints, and return the Pareto front, fastest first.

    `choices` gives the number of values of each gene. `error` and `latency_ms` return a number,
    or None (or NaN) for an infeasible genotype, which counts towards no limit. `error` is called on
    at most `evaluations` feasible genotypes, and `latency_ms` on those and at most `latency_probes`
    more. Neither is called twice on one genotype. `describe` maps a genotype to a few features
    that are cheap to compute, such as depth or multiply-adds.

    With `latency_budget_ms`, the front holds only genotypes within that budget, and may be empty.
    """
    sizes = [operator.index(size) for size in choices]
    if not sizes or not all(1 <= size <= MAX_CHOICES for size in sizes):
        raise ValueError(f"choices must give each gene 1 to {MAX_CHOICES:,} values, not {sizes}")
    if evaluations < 1:
        raise ValueError(f"evaluations must be at least 1, not {evaluations}")
    if latency_probes < 0:
        raise ValueError(f"latency_probes must be at least 0, not {latency_probes}")
    if latency_budget_ms is not None and not 0 < latency_budget_ms < math.inf:
        raise ValueError(f"latency_budget_ms must be positive and finite, not {latency_budget_ms}")
    genes = [Gene(str(i), size, size > _MAX_UNORDERED_CHOICES) for i, size in enumerate(sizes)]
    search = CulturalSearch(
        Problem(genes, describe=describe), latency_budget_ms=latency_budget_ms, seed=seed
    )
    evaluated = run_to_completion(search, error, latency_ms, evaluations, latency_probes)
    budget_ms = latency_budget_ms or math.inf
    return find_pareto_front([member for member in evaluated if member.latency_ms <= budget_ms])


def run_to_completion(
    search: CulturalSearch,
    error: Objective,
    latency_ms: Objective,
    evaluations: int,
    latency_probes: int,
) -> list[Individual]:
    """Run the ask-and-tell loop of `search`, and return the evaluated individuals in order."""
    evaluated: list[Individual] = []
    pending_ms: dict[Genotype, float] = {}  # probed, feasible so far, and not evaluated
    consecutive_infeasible = 0
    while len(evaluated) < evaluations and consecutive_infeasible < _MAX_CONSECUTIVE_INFEASIBLE:
        # Probes are distributed evenly. An evaluated genotype's probe is not in `latency_probes`.
        min_pending_count = 1 + latency_probes * (len(evaluated) + 1) // evaluations
        proposal = search.ask_evaluation() if len(pending_ms) >= min_pending_count else None
        probe = None if proposal or len(pending_ms) > latency_probes else search.ask_probe()
        if probe:
            measured_ms = _parse_objective(latency_ms(probe.genotype))
            if measured_ms is None:
                consecutive_infeasible += 1
            elif measured_ms < 0:
                raise ValueError(
                    f"latency_ms returned {measured_ms} for {probe.genotype}. "
                    "Return at least 0, or None for an infeasible genotype."
                )
            else:
                pending_ms[probe.genotype] = measured_ms
            search.tell_latency(probe.genotype, _replace_zero_latency(measured_ms, search))
            continue
        proposal = proposal or search.ask_evaluation(force=True)
        if proposal is None:
            break
        measured_ms = pending_ms.pop(proposal.genotype)
        measured_error = _parse_objective(error(proposal.genotype))
        search.tell_error(proposal.genotype, measured_error)
        consecutive_infeasible = consecutive_infeasible + 1 if measured_error is None else 0
        if measured_error is not None:
            evaluated.append(Individual(proposal.genotype, measured_error, measured_ms))
    return evaluated


def _parse_objective(value: float | None) -> float | None:
    """Return `value` as a float, or None (infeasible) if it is None or not finite."""
    return float(value) if value is not None and math.isfinite(value) else None


def _replace_zero_latency(measured_ms: float | None, search: CulturalSearch) -> float | None:
    """Replace zero with half of the smallest known latency, since the search uses ratios."""
    if measured_ms != 0:
        return measured_ms
    return min(search.max_latency_ms, *search.beliefs.domain.measured_ms.values(), 1.0) / 2
