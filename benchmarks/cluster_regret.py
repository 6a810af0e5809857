"""Regret against time for several trainer counts, on NAS-Bench-201 with Jetson latencies.

The search is real, and its asks and tells overlap as on a cluster. The durations are simulated: a
training takes 10 minutes at the median latency, scales with the cell's latency, and has 20% of
log-normal noise. One board takes 1 s for each probe, and the coordinator waits for it.
"""

import heapq
from concurrent.futures import ProcessPoolExecutor
from itertools import product

import numpy as np
from nb201 import OPS, parse_arguments

from edgenas.algorithms.cultural.problem import Problem
from edgenas.algorithms.cultural.search import CulturalSearch
from edgenas.core.records import Gene

WORKER_COUNTS, HOURS = [1, 2, 4, 8, 16, 32], [0.5, 1, 2, 4, 8, 16]
_MEDIAN_TRAINING_S, _TRAINING_LOG_STD = 600, 0.2
_PROBE_S, _MIN_PROBES_PER_EVALUATION = 1, 4
_MAX_EVALUATIONS, _TARGET_REGRET_PERCENT = 200, 5.0


def estimate_median_latency_ms(task, rng):
    genotypes = rng.integers(len(OPS), size=(500, len(task.choices))).tolist()
    entries = filter(None, (task.get_objectives(tuple(genotype)) for genotype in genotypes))
    return np.median([latency_ms for _, latency_ms in entries])


def simulate_search(task, worker_count, seed):
    """Return an N x 2 array: the hour at which each evaluation ended, and the regret then."""
    genes = [Gene(str(edge), size) for edge, size in enumerate(task.choices)]
    search = CulturalSearch(Problem(genes, describe=task.compute_descriptors), seed=seed)
    rng = np.random.default_rng(seed)
    median_latency_ms = estimate_median_latency_ms(task, rng)
    running = []  # a heap of (end time in seconds, genotype)
    now_s, evaluated, history = 0.0, [], []
    while len(evaluated) < _MAX_EVALUATIONS and now_s < 3600 * HOURS[-1]:
        has_result = running and running[0][0] <= now_s
        if len(running) < worker_count and not has_result:
            probe_count = 0
            while probe_count < _MIN_PROBES_PER_EVALUATION or not (
                proposal := search.ask_evaluation()
            ):
                genotype = search.ask_probe().genotype
                entry = task.get_objectives(genotype)
                search.tell_latency(genotype, entry[1] if entry else None)
                probe_count, now_s = probe_count + 1, now_s + _PROBE_S
            relative_latency = task.get_objectives(proposal.genotype)[1] / median_latency_ms
            training_s = relative_latency * rng.lognormal(0, _TRAINING_LOG_STD) * _MEDIAN_TRAINING_S
            heapq.heappush(running, (now_s + training_s, proposal.genotype))
        else:
            end_s, genotype = heapq.heappop(running)
            now_s = max(now_s, end_s)
            search.tell_error(genotype, task.get_objectives(genotype)[0])
            evaluated.append(genotype)
            history.append((now_s / 3600, task.compute_regret(evaluated)))
    return np.array(history)


def format_median_regret(histories, hours):
    """Return the median regret after `hours`, or "" if any search ended before then."""
    if any(history[-1, 0] < hours for history in histories):
        return ""
    regrets = [history[history[:, 0] <= hours, 1].min(initial=100) for history in histories]
    return f"{np.median(regrets):.1f}"


def get_hours_to_target(history):
    return history[history[:, 1] <= _TARGET_REGRET_PERCENT, 0].min(initial=np.inf)


def main():
    arguments = parse_arguments(__doc__)
    seeds = range(arguments.first_seed, arguments.first_seed + arguments.seeds)
    print(
        f"Median regret in % after {HOURS} hours, and the hours to reach "
        f"{_TARGET_REGRET_PERCENT:g}%."
    )
    with ProcessPoolExecutor(arguments.processes) as pool:
        for worker_count in WORKER_COUNTS:
            jobs = [(task, worker_count, seed) for task, seed in product(arguments.tasks, seeds)]
            histories = list(pool.map(simulate_search, *zip(*jobs, strict=True)))
            cells = [format_median_regret(histories, hours) for hours in HOURS]
            median_hours = np.median([get_hours_to_target(history) for history in histories])
            row = [str(worker_count), *cells, f"{median_hours:.2f}"]
            print("|", " | ".join(row), "|", flush=True)


if __name__ == "__main__":
    main()
