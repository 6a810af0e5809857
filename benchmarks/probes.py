"""Measure a latency probe's cost and repeatability, and the latency model's accuracy.

Usage: python benchmarks/probes.py [--spaces edge-32 edge-224 darts timm] [--seed 0]
"""

import argparse
import os
import tempfile
import time
from functools import partial

import numpy as np

from edgenas.algorithms.cultural.domain import Domain
from edgenas.algorithms.cultural.problem import Problem
from edgenas.core.progress import ProgressReporter
from edgenas.data.sizes import list_input_sizes, list_pretrained_sizes
from edgenas.device.detection import detect_machine
from edgenas.device.profiles import load_profile
from edgenas.execution.job_measurement import measure_network
from edgenas.execution.jobs import MeasureJob
from edgenas.measurement.cost_model import WorkloadLatencyModel
from edgenas.measurement.factory import create_backend
from edgenas.measurement.meter import LatencyMeter
from edgenas.spaces.darts.layout import OPS, Layout, list_edges
from edgenas.spaces.darts.space import DartsSpace
from edgenas.spaces.edge.space import EdgeSpace
from edgenas.spaces.pretrained.backbones import plan_backbone
from edgenas.spaces.pretrained.names import DEFAULT_BACKBONES
from edgenas.spaces.pretrained.space import PretrainedSpace
from edgenas.tasks.classification.spec import ClassificationSpec
from edgenas.workflows.resources import create_host_guard

WIDTH_MULTIPLE = load_profile("cpu").latency.width_multiple["fp32"]
MAX_TRAIN_COUNT, TEST_COUNT, REMEASURED_COUNT, TRIAL_COUNT = 100, 200, 30, 10


def create_darts_space():
    """Return eight cells of eight channels, as the `cpu` profile searches, with uniform logits."""
    cells = [{"id": index, "reduces": index in (2, 5), "table": index} for index in range(8)]
    live = np.ones((len(cells), len(list_edges(4)), len(OPS)), bool)
    layout = Layout(input_size=(32, 32), channels=8, nodes=4, cells=cells, live=live.tolist())
    return DartsSpace(layout, np.zeros(live.shape))


SPACE_FACTORIES = {
    "edge-32": lambda: EdgeSpace(list_input_sizes((32, 32)), WIDTH_MULTIPLE),
    "edge-224": lambda: EdgeSpace(list_input_sizes((224, 224)), WIDTH_MULTIPLE),
    "darts": create_darts_space,
    "timm": lambda: PretrainedSpace(
        list(map(plan_backbone, DEFAULT_BACKBONES)),
        list_pretrained_sizes((224, 224)),
        WIDTH_MULTIPLE,
    ),
}


def sample_distinct_genotypes(space, count, rng):
    genotypes = {}
    while len(genotypes) < count:
        genotypes[space.sample_genotype(rng)] = None
    return list(genotypes)


def create_probe(space):
    """Return a function from a genotype to (median latency in ms, measurement time in s)."""
    profile = load_profile("cpu")
    guard = create_host_guard(profile, None)
    meter = LatencyMeter(create_backend(profile.latency, detect_machine(), ProgressReporter()))

    def run_probe(genotype, careful=False):
        architecture, task = space.get_architecture(genotype), ClassificationSpec(class_count=10)
        start_time = time.perf_counter()
        job = MeasureJob(architecture=architecture, task=task, careful=careful)
        time_model = partial(meter.measure, guard=guard, careful=careful)
        latency = measure_network(job, guard, time_model).latency
        return latency.p50, time.perf_counter() - start_time

    return run_probe


def compute_model_errors(space, measured_ms, train_count, rng):
    """Fit the latency model to `train_count` networks, and return its relative errors on others."""
    genotypes, domain = list(measured_ms), Domain(Problem(space.genes), WorkloadLatencyModel(space))
    genotypes = [genotypes[index] for index in rng.permutation(len(genotypes))]
    train_genotypes, test_genotypes = genotypes[:train_count], genotypes[-TEST_COUNT:]
    domain.measured_ms.update((genotype, measured_ms[genotype]) for genotype in train_genotypes)
    actual_ms = [measured_ms[genotype] for genotype in test_genotypes]
    return np.abs(domain.predict_latencies_ms(test_genotypes) / actual_ms - 1)


def summarize_model_errors(space, measured_ms, train_count, rng):
    """Return the fraction of errors under 10% (mean and range over trials) and the median error."""
    errors = [
        compute_model_errors(space, measured_ms, train_count, rng) for _ in range(TRIAL_COUNT)
    ]
    fractions = np.mean(np.less(errors, 0.1), axis=1)
    return (
        f"{fractions.mean():.1%} ({fractions.min():.1%} to {fractions.max():.1%}); "
        f"{np.median(errors):.1%}"
    )


def benchmark_space(space, rng):
    """Return the cells of the space's table row."""
    run_probe = create_probe(space)
    genotypes = sample_distinct_genotypes(space, MAX_TRAIN_COUNT + TEST_COUNT, rng)
    latencies_ms, durations_s = np.array(list(map(run_probe, genotypes))).T
    remeasured = genotypes[:REMEASURED_COUNT]
    careful_ms, repeated_ms = (
        np.array([run_probe(genotype, careful=True)[0] for genotype in remeasured])
        for _ in range(2)
    )
    quick_errors = np.abs(latencies_ms[:REMEASURED_COUNT] / careful_ms - 1)
    repeat_errors = np.abs(repeated_ms / careful_ms - 1)
    measured_ms = dict(zip(genotypes, latencies_ms, strict=True))
    train_counts = 10, 30, MAX_TRAIN_COUNT
    return [
        f"{latencies_ms.min():.3f} to {latencies_ms.max():.2f}",
        f"{np.median(durations_s):.2f}, {durations_s.max():.2f}",
        *(
            f"{np.median(errors):.1%}, {errors.max():.1%}"
            for errors in (quick_errors, repeat_errors)
        ),
        *(summarize_model_errors(space, measured_ms, count, rng) for count in train_counts),
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    names = list(SPACE_FACTORIES)
    parser.add_argument("--spaces", nargs="+", default=names, choices=names)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    print("| Space | ms | Probe, s | Quick to careful | Careful twice | After 10 | 30 | 100 |")
    for name in arguments.spaces:
        cells = benchmark_space(SPACE_FACTORIES[name](), np.random.default_rng(arguments.seed))
        print("|", " | ".join([name, *cells]), "|", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as os.environ["EDGENAS_CACHE"]:
        main()
