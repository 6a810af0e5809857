"""Adaptive selection of the knowledge source that generates the next offspring."""

from collections.abc import Iterable

import numpy as np

_DECAY = 0.9
_UNIFORM_FRACTION = 0.5


class SourceSelector:
    """Samples half uniformly, and half in proportion to recent successes per unit of cost."""

    def __init__(self, names: Iterable[str]) -> None:
        # The prior for every source is one success in two offspring.
        self._successes = dict.fromkeys(names, 1.0)
        self._costs = dict.fromkeys(self._successes, 2.0)
        self.counts = {name: {"children": 0, "successes": 0} for name in self._successes}
        """Totals over the whole search, without decay. The keys are stored in runs."""

    def record_outcome(self, name: str, *, is_success: bool, relative_cost: float) -> None:
        """Record one evaluated offspring of the source `name`. Unknown names are ignored."""
        if name in self._successes:
            self._successes[name] = _DECAY * self._successes[name] + is_success
            self._costs[name] = _DECAY * self._costs[name] + relative_cost
            self.counts[name]["children"] += 1
            self.counts[name]["successes"] += is_success

    def compute_probabilities(self) -> dict[str, float]:
        rates = {name: self._successes[name] / cost for name, cost in self._costs.items()}
        min_probability, total = _UNIFORM_FRACTION / len(rates), sum(rates.values())
        return {
            name: min_probability + (1 - _UNIFORM_FRACTION) * rate / total
            for name, rate in rates.items()
        }

    def sample_source(self, rng: np.random.Generator) -> str:
        probabilities = self.compute_probabilities()
        return list(probabilities)[rng.choice(len(probabilities), p=list(probabilities.values()))]
