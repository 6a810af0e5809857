"""NAS-Bench-201's cells, with latencies measured on Jetsons, as search problems.

The table has one row per cell, with the columns `arch`, `<data>_test_acc`, `<data>_tx2_ms` and
`nano_ms`. `nano_ms` is empty for a cell that has no path from its input to its output.
"""

import argparse
import csv
import functools
import gzip
import itertools
import re
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

import moocore
import numpy as np

OPS = ["none", "skip_connect", "nor_conv_1x1", "nor_conv_3x3", "avg_pool_3x3"]
EDGE_COUNT = 6
PATHS = [(3,), (0, 4), (1, 5), (0, 2, 5)]  # the edges on each path from input to output
BOARDS, DATASETS = ["tx2", "nano"], ["cifar10", "cifar100", "imagenet16"]


class Task(NamedTuple):
    """The errors of one dataset and the latencies of one board."""

    table_path: str
    board: str
    dataset: str
    cell_count: int = 1
    """A chain of cells is a larger space. Its latency is their sum, and its error their mean."""
    has_budget: bool = False

    @property
    def budget_ms(self):
        """The latency one third of the way along the true front, or None without a budget."""
        latencies_ms = _compute_true_front(self)[:, 1]
        return latencies_ms.min() + np.ptp(latencies_ms) / 3 if self.has_budget else None

    @property
    def choices(self):
        """The number of values of each gene."""
        return [len(OPS)] * EDGE_COUNT * self.cell_count

    def get_objectives(self, genotype):
        """Return (error in %, latency in ms), or None if `genotype` is infeasible."""
        table = _read_table(self.table_path, self.board, self.dataset)
        rows = [table.get(cell) for cell in _split_cells(genotype)]
        if None in rows:
            return None
        errors, latencies_ms = zip(*rows, strict=True)
        return sum(errors) / self.cell_count, sum(latencies_ms)

    def compute_descriptors(self, genotype):
        cell_descriptors = map(_compute_cell_descriptors, _split_cells(genotype))
        return [sum(values) for values in zip(*cell_descriptors, strict=True)]

    def compute_regret(self, genotypes):
        """Return the percentage of the true front's hypervolume that `genotypes` do not cover.

        With a budget, return their lowest error within it minus the true lowest, as a percentage
        of the front's error range.
        """
        front = _compute_true_front(self)
        evaluated = np.array(list(map(self.get_objectives, genotypes)))
        if self.has_budget:
            evaluated_error, true_error = (
                points[points[:, 1] <= self.budget_ms, 0].min(initial=100)
                for points in (evaluated, front)
            )
            return 100 * (evaluated_error - true_error) / np.ptp(front[:, 0])

        def compute_hypervolume(points):
            scaled = (points - front.min(axis=0)) / np.ptp(front, axis=0)
            return moocore.hypervolume(scaled, ref=[1.1, 1.1])

        return 100 * (1 - compute_hypervolume(evaluated) / compute_hypervolume(front))


def _split_cells(genotype):
    return [genotype[start : start + EDGE_COUNT] for start in range(0, len(genotype), EDGE_COUNT)]


@functools.cache
def _read_table(path, board, dataset):
    """Return (error in %, latency in ms) by cell, for the feasible cells."""
    with gzip.open(path, "rt") as file:
        return {
            tuple(OPS.index(op) for op in re.findall(r"(\w+)~", row["arch"])): (
                100 - float(row[f"{dataset}_test_acc"]),
                float(row["nano_ms" if board == "nano" else f"{dataset}_tx2_ms"]),
            )
            for row in csv.DictReader(file)
            if row["nano_ms"]
        }


@functools.cache
def _compute_true_front(task):
    """Return the Pareto front cell by cell: every part of an optimal chain is itself optimal."""
    objectives = np.array(list(_read_table(task.table_path, task.board, task.dataset).values()))
    front = cell_front = moocore.filter_dominated(objectives) / [task.cell_count, 1]
    for _ in range(task.cell_count - 1):
        front = moocore.filter_dominated((front[:, None] + cell_front).reshape(-1, 2))
    return front


@functools.cache
def _compute_cell_descriptors(cell):
    live_paths = [path for path in PATHS if all(cell[edge] for edge in path)]
    live_ops = [cell[edge] for edge in {edge for path in live_paths for edge in path}]
    op_counts = [live_ops.count(op) for op in range(1, len(OPS))]
    conv_counts = [sum(cell[edge] in (2, 3) for edge in path) for path in live_paths] or [0]
    has_identity_path = any(all(cell[edge] == 1 for edge in path) for path in live_paths)
    return [*op_counts, min(conv_counts), max(conv_counts), len(live_paths), has_identity_path]


def parse_arguments(description, **choices_by_option):
    """Parse the common options. Each keyword adds an option that selects from its value."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("table")
    for name, choices in {"data": DATASETS, **choices_by_option}.items():
        parser.add_argument(f"--{name}", nargs="+", default=choices, choices=choices)
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--processes", type=int, default=2)
    arguments = parser.parse_args()
    arguments.tasks = [
        Task(arguments.table, board, dataset) for board in BOARDS for dataset in arguments.data
    ]
    return arguments


def compute_regrets(searcher, tasks, evaluation_counts, arguments):
    """Return the regrets by task, seed and evaluation count.

    `searcher(task, evaluation_count, seed)` returns the genotypes that it evaluated, in order.
    """
    seeds = range(arguments.first_seed, arguments.first_seed + arguments.seeds)
    run_searcher = functools.partial(_run_searcher, searcher, evaluation_counts)
    with ProcessPoolExecutor(arguments.processes) as pool:
        regrets = list(pool.map(run_searcher, itertools.product(tasks, seeds)))
    return np.reshape(regrets, (len(tasks), len(seeds), len(evaluation_counts)))


def _run_searcher(searcher, evaluation_counts, task_and_seed):
    task, seed = task_and_seed
    genotypes = searcher(task, max(evaluation_counts), seed)
    return [task.compute_regret(genotypes[:count]) for count in evaluation_counts]
