"""Measure the cost of three error estimators, and their rank correlation with a full training.

Usage: python benchmarks/estimators.py CIFAR10_DIRECTORY [--train-on cuda]
"""

import argparse
import functools
import itertools
import json
import time
from pathlib import Path

import numpy as np
import torch
from scipy.stats import kendalltau
from trials import Trial, compute_error_rate

from edgenas.algorithms.successive_halving import compute_depth_correction
from edgenas.data.augmentation import Augmentation
from edgenas.data.loader import BatchSampler, to_network_input
from edgenas.tasks.classification.training import create_workload
from edgenas.training.recipes import Recipe
from edgenas.training.step.planner import Planner
from edgenas.training.step.runner import StepRunner, prepare_workload

FULL_TRAINING_EPOCHS = 14
SUPERNET_BATCH_SIZE, RECALIBRATION_BATCH_COUNT = 256, 20


class SharedWeights:
    """One tensor per layer position and kernel size. A network uses a leading slice of each."""

    def __init__(self):
        self._tensors = {}

    def copy_to(self, network):
        for tensor, shared_slice in self._match_slices(network):
            tensor.copy_(shared_slice)

    def copy_from(self, network):
        for tensor, shared_slice in self._match_slices(network):
            shared_slice.copy_(tensor)

    def _match_slices(self, network):
        """Yield each tensor of `network` with its shared slice, growing the shared tensors."""
        for name, tensor in network.state_dict().items():
            key = name, tensor.ndim, tensor.shape[2:]
            previous = self._tensors.get(key, tensor).to(tensor.device)
            shape = [max(sizes) for sizes in zip(tensor.shape, previous.shape, strict=True)]
            shared = previous.new_zeros(shape)
            for source in (tensor, previous):
                shared[tuple(map(slice, source.shape))] = source
            self._tensors[key] = shared
            yield tensor, shared[tuple(map(slice, tensor.shape))]


def train_from_scratch(trial, networks, epochs):
    return [trial.train_network(network, epochs).validation for network in networks]


def train_with_inheritance(trial, networks, epochs):
    """Start each network from the weights of the networks that were trained before it."""
    shared_weights, validations = SharedWeights(), []
    for network in networks:
        shared_weights.copy_to(network)
        validations.append(trial.train_network(network, epochs).validation)
        shared_weights.copy_from(network)
    return validations


def train_as_supernet(trial, networks, epochs):
    """Train the networks round-robin on one set of weights, and then recalibrate batch norm."""
    shared_weights, batch_size = SharedWeights(), SUPERNET_BATCH_SIZE
    step_count = round(epochs * trial.images.train_count / batch_size)
    sampler = BatchSampler(trial.images.train_count, batch_size, seed=0)
    batch_numbers, trainings = itertools.count(), []
    for network in networks:
        workload = create_workload(network)
        footprint = prepare_workload(workload, trial.rules, batch_size)
        optimizers = Recipe().create_optimizers(network, footprint.amp, step_count * len(networks))
        planner = Planner(footprint, trial.rules, batch_size, trial.guard)
        trainings.append((network, optimizers, StepRunner(workload, optimizers, planner)))

    def load_next_batch(network):
        examples = trial.images.get_train_examples(network.input_size)
        params = Augmentation().sample(batch_size, network.input_size, np.random.default_rng(0))
        indices = sampler.get_indices(next(batch_numbers))
        return (
            trial.loader.load_pixels(examples, indices),
            trial.loader.send(examples.labels[indices]),
            trial.loader.send(params.indices),
        )

    for step in range(step_count):
        for network, optimizers, runner in trainings:
            shared_weights.copy_to(network)
            Recipe().set_learning_rates(optimizers, step / step_count)
            runner.run_step(functools.partial(load_next_batch, network), step)
            shared_weights.copy_from(network)
    validations = []
    for network in networks:
        shared_weights.copy_to(network)
        with torch.no_grad():
            for _ in range(RECALIBRATION_BATCH_COUNT):
                network(to_network_input(load_next_batch(network)[0]))
        val_examples = trial.images.get_val_examples(network.input_size)
        validations.append(trial.validate_network(network, val_examples))
    return validations


ESTIMATORS = {
    "from_scratch": train_from_scratch,
    "inherited": train_with_inheritance,
    "supernet": train_as_supernet,
}


def compute_ground_truth(trial, count, min_latency_ms, seed):
    """Fully train `count` networks from the prior, with 1 to 2 times `min_latency_ms`."""
    rng, candidates = np.random.default_rng(seed), list[dict]()
    while len(candidates) < count:
        genotype = trial.space.sample_genotype(rng)
        architecture = trial.space.get_architecture(genotype)
        if any(candidate["architecture"] == architecture for candidate in candidates):
            continue
        if min_latency_ms <= trial.measure_latency_ms(architecture) <= 2 * min_latency_ms:
            network = trial.create_network(architecture, 1)
            result = trial.train_network(
                network, FULL_TRAINING_EPOCHS, test_transforms=True, seed=1
            )
            depth, error = trial.space.get_depth(genotype), compute_error_rate(result.validation)
            candidates.append({"architecture": architecture, "depth": depth, "error": error})
    return candidates


def compute_taus(trial, estimator, ground_truth, epochs, seed):
    """Return Kendall's tau for the estimator's error, loss and depth-corrected loss."""
    # The order matters to the estimators that share weights.
    order = np.random.default_rng(seed).permutation(len(ground_truth))
    candidates = [ground_truth[index] for index in order]
    networks = [
        trial.create_network(candidate["architecture"], seed + 2) for candidate in candidates
    ]
    validations = estimator(trial, networks, epochs)
    estimates = [
        (
            compute_error_rate(validation),
            validation.loss,
            validation.loss / compute_depth_correction(candidate["depth"], epochs),
        )
        for candidate, validation in zip(candidates, validations, strict=True)
    ]
    true_errors = [candidate["error"] for candidate in candidates]
    return [kendalltau(column, true_errors).statistic for column in np.transpose(estimates)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--candidates", type=int, default=16)
    parser.add_argument(
        "--fastest-ms", type=float, default=0.03, help="candidates have 1 to 2 times this latency"
    )
    parser.add_argument("--draw", type=int, default=0, help="the seed that samples the candidates")
    parser.add_argument("--truth", type=Path, help="a file that caches the full trainings' results")
    parser.add_argument("--epochs", type=float, default=0.5)
    parser.add_argument("--seeds", type=int, default=4)
    parser.add_argument("--train-on", choices=["cpu", "cuda"], default="cpu")
    arguments = parser.parse_args()
    trial = Trial(arguments.data, device=arguments.train_on)
    if arguments.truth and arguments.truth.exists():
        ground_truth = json.loads(arguments.truth.read_text())
    else:
        ground_truth = compute_ground_truth(
            trial, arguments.candidates, arguments.fastest_ms, arguments.draw
        )
        if arguments.truth:
            arguments.truth.write_text(json.dumps(ground_truth))
    print("| Estimator | Seconds each | Tau by error | By loss | Depth-corrected | Each seed |")
    for name, estimator in ESTIMATORS.items():
        start_s = time.perf_counter()
        taus = [
            compute_taus(trial, estimator, ground_truth, arguments.epochs, seed)
            for seed in range(arguments.seeds)
        ]
        network_s = (time.perf_counter() - start_s) / len(ground_truth) / arguments.seeds
        mean_taus = " | ".join(f"{tau:.2f}" for tau in np.mean(taus, axis=0))
        seed_taus = ", ".join(f"{tau:.2f}" for *_, tau in taus)
        print(f"| {name} | {network_s:.1f} | {mean_taus} | {seed_taus} |", flush=True)


if __name__ == "__main__":
    main()
