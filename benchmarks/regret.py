"""Compare CA-NAS with baseline searchers on NAS-Bench-201, with latencies measured on Jetsons.

Usage: python benchmarks/regret.py TABLE.csv.gz

Regret is the fraction of the true front's hypervolume that a search misses. With genes alone,
CA-NAS should match the best baseline. With descriptors and probes, it should do so with half as
many evaluations.
"""

from functools import partial

import numpy as np
from nb201 import compute_regrets, parse_arguments
from searchers import BASELINES, run_ca_nas

EVALUATION_COUNTS = [25, 50, 100]


def print_rows(name, tasks, regrets):
    for task, task_regrets in zip(tasks, regrets, strict=True):
        columns = np.percentile(task_regrets, [50, 25, 75], axis=0).T
        cells = ["{:.1f} ({:.1f} to {:.1f})".format(*quartiles) for quartiles in columns]
        print("|", " | ".join([name, task.board, task.dataset, *cells]), "|", flush=True)


def main():
    arguments = parse_arguments(__doc__)
    tasks, baseline_counts = arguments.tasks, [*EVALUATION_COUNTS, 2 * EVALUATION_COUNTS[-1]]
    print(
        f"Median regret in %, with quartiles, after {EVALUATION_COUNTS} evaluations; "
        f"for baselines also after {baseline_counts[-1]}."
    )
    ca_nas_regrets = {}
    for name, is_informed in [("CA-NAS, genes only", False), ("CA-NAS, informed", True)]:
        searcher = partial(run_ca_nas, is_informed=is_informed)
        ca_nas_regrets[name] = compute_regrets(searcher, tasks, EVALUATION_COUNTS, arguments)
        print_rows(name, tasks, ca_nas_regrets[name])
    baseline_regrets = []
    for name, baseline in BASELINES.items():
        baseline_regrets.append(compute_regrets(baseline, tasks, baseline_counts, arguments))
        print_rows(name, tasks, baseline_regrets[-1])
    best_regrets = np.median(baseline_regrets, axis=2).min(axis=0)
    print("The best baseline:", *best_regrets.round(1).tolist(), sep="\n")
    # Genes only is compared at the same evaluation counts, and informed at twice its counts.
    targets = best_regrets[:, :-1], best_regrets[:, 1:]
    for (name, regrets), target_regrets in zip(ca_nas_regrets.items(), targets, strict=True):
        ratios = np.median(regrets, axis=1) / target_regrets
        print(
            f"{name} meets its target in {(ratios <= 1).sum()} of {ratios.size} cases, with "
            f"{ratios.min():.2f} to {ratios.max():.2f} times the target regret."
        )


if __name__ == "__main__":
    main()
