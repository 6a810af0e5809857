"""Measure the CPU time of a CA-NAS proposal against the number of evaluations so far.

Usage: python benchmarks/searcher_time.py

The search uses the `edge` space and its latency model. Latencies and errors are computed from
formulas, so the searcher accounts for all the time.
"""

import argparse
import time

import numpy as np

from edgenas.algorithms.cultural.api import run_to_completion
from edgenas.algorithms.cultural.problem import Problem
from edgenas.algorithms.cultural.search import CulturalSearch
from edgenas.measurement.cost_model import WorkloadLatencyModel
from edgenas.spaces.edge.space import EdgeSpace

PROBES_PER_EVALUATION = 1


def measure_proposal_times_s(evaluation_count, budget_ms):
    """Return the CPU seconds per proposal between each two consecutive evaluations."""
    space, rng = EdgeSpace([(16, 16), (24, 24), (32, 32)], 8), np.random.default_rng(0)
    descriptor_count = len(space.compute_descriptors(space.sample_genotype(rng)))
    coefficients, timestamps_s = rng.normal(0, 0.02, descriptor_count), []

    def compute_latency_ms(genotype):
        mean_ms = 0.01 + 1e-8 * np.exp(space.compute_descriptors(genotype)[0])
        return mean_ms * rng.lognormal(0, 0.02)

    def compute_error(genotype):
        timestamps_s.append(time.process_time())
        descriptors = space.compute_descriptors(genotype)
        return np.exp(2 - 0.2 * descriptors[0] + coefficients @ descriptors) + rng.normal(0, 0.005)

    search = CulturalSearch(
        Problem(space.genes, space.canonicalize, space.compute_descriptors, space.sample_genotype),
        latency_budget_ms=budget_ms,
        latency_model=WorkloadLatencyModel(space),
        seed=0,
    )
    probe_count = PROBES_PER_EVALUATION * evaluation_count
    run_to_completion(search, compute_error, compute_latency_ms, evaluation_count, probe_count)
    return np.diff(timestamps_s) / (1 + PROBES_PER_EVALUATION)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--evaluations", type=int, default=5000)
    evaluation_count = parser.parse_args().evaluations
    counts = [count for count in (50, 500, 1500) if count < evaluation_count] + [evaluation_count]
    print(f"| Budget | Mean ms per proposal, in the last half of {counts} evaluations |")
    for budget_ms in (0.06, None):
        times_s = measure_proposal_times_s(evaluation_count, budget_ms)
        cells = (f"{1000 * times_s[count // 2 : count].mean():.0f}" for count in counts)
        print(f"| {budget_ms} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
