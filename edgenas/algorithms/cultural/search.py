"""The ask-and-tell interface of CA-NAS.

A genotype is first *probed* for its latency, which is cheap. The most promising probed genotype is
then *evaluated* for its error, which is expensive. Several asks may be pending, and tells may come
in any order. If probes are expensive too, genotypes use predicted latencies, and
`ask_measurement` selects the few to measure.
"""

import copy
import itertools
import json
import math
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np
from threadpoolctl import ThreadpoolController

from edgenas.algorithms.cultural.beliefs import BeliefSpace
from edgenas.algorithms.cultural.domain import (
    MIN_TARGET_FRACTION,
    GenericLatencyModel,
    LatencyModel,
)
from edgenas.algorithms.cultural.problem import Problem
from edgenas.algorithms.cultural.source_selection import SourceSelector
from edgenas.algorithms.cultural.surrogate import HyperparameterState
from edgenas.core.records import Genotype

INITIAL_POPULATION_SIZE = 6
_OFFSPRING_COUNT = 24
_INITIAL_REPAIR_COUNT = 4
_MAX_POOL_SIZE = 40
_ELITE_COUNT = 2
# A genotype predicted to exceed `max_latency_ms` by this factor is not worth a measurement.
_MAX_MEASURED_LATENCY_FACTOR = 1.5


class Proposal(NamedTuple):
    """A genotype to probe or evaluate. The field names are stored in `probe` events."""

    genotype: Genotype
    source: str
    """The name of a knowledge source, or "prior" for a random sample."""
    predicted_ms: float | None = None


class CulturalSearch:
    """A cultural algorithm that minimizes error and latency."""

    def __init__(
        self,
        problem: Problem,
        *,
        latency_budget_ms: float | None = None,
        latency_model: LatencyModel | None = None,
        seed: int | None = None,
        sources: Collection[str] | None = None,
    ) -> None:
        """`sources` enables only the named knowledge sources, for ablations."""
        self._problem = problem
        self._rng = np.random.default_rng(seed)
        self._budget_ms = latency_budget_ms
        self.max_latency_ms = latency_budget_ms or math.inf
        """The latency limit. Callers lower it if slower candidates cost too much to train."""
        self.beliefs = BeliefSpace(
            problem, latency_model or GenericLatencyModel(problem), self._rng
        )
        self.source_selector = SourceSelector(
            name for name in self.beliefs.sources if not sources or name in sources
        )
        self._uses_error_model = not sources or "history" in sources
        self._proposals: dict[Genotype, Proposal] = {}
        self._unevaluated_pool: list[Genotype] = []
        self._unmeasured: set[Genotype] = set()
        self._pending_evaluations: list[Genotype] = []
        self._costs: list[float] = []
        self._all_genotypes = itertools.product(*(range(gene.size) for gene in problem.genes))
        self._blas = ThreadpoolController().select(user_api="blas")

    def ask_probe(self) -> Proposal | None:
        """Return a new genotype whose latency to measure, or None if the space is exhausted."""
        # The matrices are small, and idle BLAS threads would spin during the next measurement.
        with self._blas.limit(limits=1):
            if self._is_initializing:
                source, genotype = "prior", self._sample_initial()
            elif self._uses_error_model and self.beliefs.history.reset_if_stalled():
                # The search has stalled under the error model, so this restart ignores the model.
                source = "history"
                genotype = self._generate_offspring(source, use_local_search=False)
            else:
                source = self.source_selector.sample_source(self._rng)
                genotype = self._generate_offspring(source, use_local_search=self._uses_error_model)
            if genotype is None:
                source, genotype = "prior", self._find_unseen_genotype()
            if genotype is None:
                return None
            domain = self.beliefs.domain
            predicted_ms = (
                float(domain.predict_latencies_ms([genotype])[0]) if domain.can_predict else None
            )
        self._proposals[genotype] = Proposal(genotype, source, predicted_ms)
        return self._proposals[genotype]

    def tell_latency(
        self, genotype: Genotype, latency_ms: float | None, source: str = "prior"
    ) -> None:
        """Record a measured latency, or None if `genotype` is infeasible.

        `genotype` need not come from an ask, and a later call replaces its latency.
        """
        self._proposals.setdefault(genotype, Proposal(genotype, source))
        domain = self.beliefs.domain
        was_known = genotype in domain.measured_ms or genotype in self._unmeasured
        self._unmeasured.discard(genotype)
        if latency_ms is None:
            self._unevaluated_pool = [g for g in self._unevaluated_pool if g != genotype]
            return
        if not was_known:
            self._unevaluated_pool.append(genotype)
        domain.measured_ms[genotype] = latency_ms
        errors = self.beliefs.history.errors
        if genotype in errors or self._unmeasured & errors.keys():
            self._update_beliefs()

    def tell_unmeasured(self, genotype: Genotype, source: str = "prior") -> None:
        """Let `genotype` be evaluated with a predicted latency. Requires `Domain.can_predict`."""
        self._proposals.setdefault(genotype, Proposal(genotype, source))
        self._unmeasured.add(genotype)
        self._unevaluated_pool.append(genotype)

    def ask_measurement(self) -> Proposal | None:
        """Return the unmeasured genotype whose latency is most informative.

        Considers the archive's best members and the unevaluated pool. Returns None if their
        predicted latencies are already precise enough.
        """
        domain, archive = self.beliefs.domain, self.beliefs.situational.archive
        members = archive[-_ELITE_COUNT:] if self._budget_ms else archive
        elites = [member.genotype for member in members]
        recent = self._unevaluated_pool[-_MAX_POOL_SIZE:]
        pool = [genotype for genotype in (*elites, *recent) if genotype in self._unmeasured]
        if not pool:
            return None
        with self._blas.limit(limits=1):
            predicted_ms = domain.predict_latencies_ms(pool)
            weights = np.where([genotype in elites for genotype in pool], len(pool) / 2, 1.0)
            weights *= predicted_ms < _MAX_MEASURED_LATENCY_FACTOR * self.max_latency_ms
            index = domain.select_probe_by_variance_reduction(pool, weights)
        if index is None:
            return None
        return self._proposals[pool[index]]._replace(predicted_ms=float(predicted_ms[index]))

    def ask_evaluation(self, *, force: bool = False) -> Proposal | None:
        """Return the probed genotype to evaluate next, or None if more probes are needed first.

        With `force`, return a genotype even if all are outside the useful latency range.
        """
        pool = self._unevaluated_pool
        latencies_ms = dict(zip(pool, self.beliefs.domain.predict_latencies_ms(pool), strict=True))
        feasible = [genotype for genotype in pool if latencies_ms[genotype] <= self.max_latency_ms]
        min_ms = MIN_TARGET_FRACTION * self._compute_min_latency_ms()
        in_range = [genotype for genotype in feasible if latencies_ms[genotype] >= min_ms]
        eligible = (in_range or (feasible if force else []))[-_MAX_POOL_SIZE:]
        if eligible:
            with self._blas.limit(limits=1):
                genotype = eligible[self._select_evaluation_index(eligible)]
        elif force and pool:
            genotype = min(pool, key=latencies_ms.__getitem__)
        else:
            return None
        pool.remove(genotype)
        self._pending_evaluations.append(genotype)
        return self._proposals[genotype]

    def tell_error(
        self, genotype: Genotype, error: float | None, *, fidelity: float = 1.0, cost: float = 1.0
    ) -> None:
        """Record an error, or None if `genotype` is infeasible.

        After more training, call this again with a higher `fidelity`.
        """
        history = self.beliefs.history
        is_new = genotype not in history.errors
        if genotype in self._unevaluated_pool:  # it did not come from ask_evaluation
            self._unevaluated_pool.remove(genotype)
        if genotype in self._pending_evaluations:
            self._pending_evaluations.remove(genotype)
        if error is not None:
            history.record_error(genotype, error, fidelity)
            self._update_beliefs()
        if is_new:
            archive = self.beliefs.situational.archive
            is_success = any(member.genotype == genotype for member in archive)
            history.stalled_evaluations = 0 if is_success else history.stalled_evaluations + 1
            self._costs.append(max(cost, 1e-9))
            relative_cost = self._costs[-1] * len(self._costs) / sum(self._costs)
            self.source_selector.record_outcome(
                self._proposals[genotype].source, is_success=is_success, relative_cost=relative_cost
            )

    def get_state(self) -> dict[str, Any]:
        """Return the state that asks modify, in JSON form. All other state follows from the tells.

        To rebuild a search, replay the tells in order, and before each tell call `set_state` with
        the state saved for that tell. The keys are stored in runs.
        """
        history = self.beliefs.history
        return {
            # A string, because other JSON parsers would round the 128-bit integers.
            "random": json.dumps(self._rng.bit_generator.state),
            "stalled_for": history.stalled_evaluations,
            "tuning": history.model.hyperparameter_state,
        }

    def set_state(self, state: dict[str, Any]) -> None:
        """Restore a result of `get_state`."""
        self._rng.bit_generator.state = json.loads(state["random"])
        self.beliefs.history.stalled_evaluations = state["stalled_for"]
        self.beliefs.history.model.hyperparameter_state = HyperparameterState(*state["tuning"])

    def summarize_beliefs(self) -> dict[str, Any]:
        """Return the fields of a `beliefs` event, in JSON form."""
        norms = zip(self._problem.genes, self.beliefs.normative.norms, strict=True)
        errors, latencies_ms = self.beliefs.normative.intervals.T.tolist()
        return {
            "shares": self.source_selector.compute_probabilities(),
            "tallies": copy.deepcopy(self.source_selector.counts),
            "norms": {gene.name: norm.round(3).tolist() for gene, norm in norms},
            "error_interval": errors,
            "latency_interval_ms": latencies_ms,
        }

    @property
    def _is_initializing(self) -> bool:
        return len(self.beliefs.history.errors) < INITIAL_POPULATION_SIZE

    def _update_beliefs(self) -> None:
        self.beliefs.update(self.max_latency_ms, self._budget_ms is not None)

    def _compute_min_latency_ms(self) -> float:
        """Return the lowest useful latency, which is 0 without a budget.

        With a budget, a genotype much faster than the most accurate ones leaves the budget unused.
        """
        if self._is_initializing or not self._budget_ms:
            return 0.0
        elite_ms = self.beliefs.situational.max_elite_latency_ms
        return MIN_TARGET_FRACTION * min(elite_ms, self.max_latency_ms)

    def _sample_initial(self) -> Genotype | None:
        """Return an unseen sample of the prior. With a budget, its latency is just under it."""
        domain = self.beliefs.domain
        if not domain.can_predict or math.isinf(self.max_latency_ms):
            return next(iter(self._filter_unseen([self._problem.sample_genotype(self._rng)])), None)
        samples = [self._problem.sample_genotype(self._rng) for _ in range(_OFFSPRING_COUNT)]
        min_ms = MIN_TARGET_FRACTION * self.max_latency_ms if self._budget_ms else 0.0
        latencies_ms = domain.predict_latencies_ms(samples)
        if self._budget_ms:
            # The nearest samples need the fewest mutations, and so stay closest to the prior.
            distances = np.maximum(min_ms / latencies_ms, latencies_ms / self.max_latency_ms)
            samples = [samples[index] for index in np.argsort(distances)]
        repaired = domain.repair_latency(
            samples[:_INITIAL_REPAIR_COUNT], min_ms, self.max_latency_ms, self._rng
        )
        return next(iter(self._filter_unseen(repaired)), None)

    def _generate_offspring(self, source: str, *, use_local_search: bool) -> Genotype | None:
        """Return one unseen genotype from `source`, repaired to the useful latency range."""
        offspring = self.beliefs.sources[source].propose(_OFFSPRING_COUNT, self._rng)
        if math.isfinite(self.max_latency_ms):
            # Local search needs only a few good starts, and the last repairs take the most rounds.
            allowed_violations = len(offspring) // 2 if use_local_search else 0
            min_ms = self._compute_min_latency_ms()
            offspring = self.beliefs.domain.repair_latency(
                offspring, min_ms, self.max_latency_ms, self._rng, allowed_violations
            )
        offspring = self._filter_unseen(offspring) or self._filter_unseen(
            [self._problem.mutate_genes(genotype, self._rng) for genotype in offspring]
        )
        offspring = self._filter_useful(offspring) or offspring
        if offspring and use_local_search:
            return self.beliefs.history.run_local_search(offspring, self._filter_useful, self._rng)
        return next(iter(offspring), None)

    def _select_evaluation_index(self, genotypes: list[Genotype]) -> int:
        history, domain = self.beliefs.history, self.beliefs.domain
        if not self._is_initializing:
            if not self._uses_error_model:
                return -1
            return int(history.compute_acquisition(genotypes).argmax())
        log_ms = np.log(domain.predict_latencies_ms(genotypes))
        selected_log_ms = np.log(
            domain.predict_latencies_ms([*history.errors, *self._pending_evaluations])
        )
        if self._budget_ms:
            return int(log_ms.argmax())
        # Without a budget, use farthest-point sampling on log latency, starting from the median.
        if not len(selected_log_ms):
            return int(np.argsort(log_ms)[len(log_ms) // 2])
        return int(np.abs(log_ms[:, None] - selected_log_ms).min(axis=1).argmax())

    def _filter_useful(self, genotypes: list[Genotype]) -> list[Genotype]:
        """Return the unseen genotypes whose predicted latency is at least the useful minimum."""
        unseen, min_ms = self._filter_unseen(genotypes), self._compute_min_latency_ms()
        if not min_ms:
            return unseen
        return list(
            itertools.compress(unseen, self.beliefs.domain.predict_latencies_ms(unseen) >= min_ms)
        )

    def _filter_unseen(self, genotypes: list[Genotype]) -> list[Genotype]:
        return [g for g in dict.fromkeys(genotypes) if g not in self._proposals]

    def _find_unseen_genotype(self) -> Genotype | None:
        """Try uniform samples, then enumerate the space. Return None if it is exhausted."""
        samples = (self._problem.sample_uniform_genotype(self._rng) for _ in range(100))
        genotypes = itertools.chain(samples, map(self._problem.canonicalize, self._all_genotypes))
        return next((genotype for genotype in genotypes if genotype not in self._proposals), None)
