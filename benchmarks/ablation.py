"""Measure the regret of CA-NAS without each of its knowledge sources.

Usage: python benchmarks/ablation.py TABLE.csv.gz

An omitted source makes no proposals. Omitting history also removes the error model, and omitting
the domain also removes the latency model.
"""

from functools import partial

import numpy as np
from nb201 import compute_regrets, parse_arguments
from searchers import run_ca_nas

SOURCES = {"normative", "situational", "topographic", "domain", "history"}
MODEL_FREE_SOURCES = {"normative", "situational", "topographic"}
# The task's overridden fields, whether the search is informed, and the evaluation count.
SETTINGS: dict[str, tuple[dict, bool, int]] = {
    "One cell": ({}, False, 50),
    "One cell, informed": ({}, True, 25),
    "Three cells": ({"cell_count": 3}, False, 50),
    "Three cells, a budget": ({"cell_count": 3, "has_budget": True}, False, 50),
    "Eight cells": ({"cell_count": 8}, False, 100),
}
_REGRET_OFFSET = 0.3  # keeps the logarithm of a zero regret finite


class ConstantLatencyModel:
    """Predicts the geometric mean of the measured latencies for every genotype."""

    prior_measurement_count = 0

    def fit(self, genotypes, latencies_ms):
        self._log_latencies = np.log(latencies_ms)

    def predict(self, genotypes):
        return np.full(len(genotypes), np.exp(self._log_latencies.mean()))

    def compute_covariance(self, genotypes):
        return self._log_latencies.var() * np.eye(len(genotypes))


def run_ablated_search(omitted_sources, is_informed, task, evaluation_count, seed):
    model = ConstantLatencyModel() if "domain" in omitted_sources else None
    sources = SOURCES - omitted_sources
    return run_ca_nas(
        task, evaluation_count, seed, is_informed, sources=sources, latency_model=model
    )


def compute_log_regrets(omitted_sources, arguments):
    """Return the log regrets by setting, task and seed."""
    regrets = []
    for name in arguments.settings:
        task_fields, is_informed, evaluation_count = SETTINGS[name]
        tasks = [task._replace(**task_fields) for task in arguments.tasks]
        searcher = partial(run_ablated_search, omitted_sources, is_informed)
        regrets.append(compute_regrets(searcher, tasks, [evaluation_count], arguments))
    return np.log(_REGRET_OFFSET + np.array(regrets))


def main():
    arguments = parse_arguments(__doc__, settings=list(SETTINGS))
    print("Regret relative to the full search's: a geometric mean, with its standard error.")
    print("| Without |", " | ".join(arguments.settings), "|")
    full_log_regrets = compute_log_regrets(set(), arguments)
    for omitted_sources in [*({name} for name in sorted(SOURCES)), MODEL_FREE_SOURCES]:
        cells = (
            f"{np.exp(log_ratios.mean()):.2f} ± {log_ratios.std() / log_ratios.size**0.5:.2f}"
            for log_ratios in compute_log_regrets(omitted_sources, arguments) - full_log_regrets
        )
        print(f"| {', '.join(sorted(omitted_sources))} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
