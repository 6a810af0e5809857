"""Optuna and random-search baselines that use edgenas's `edge` space, timing and training.

Half of the time goes to short trainings of networks that meet the latency budget. The network with
the lowest validation loss then gets edgenas's final training for the other half.
"""

import math
import time
from collections.abc import Callable
from functools import partial

import numpy as np
import optuna

SHORT_EPOCHS = 0.5
_PENALTY_LOSS = 10  # above any validation loss
_MIN_BUDGET_FRACTION = 0.7


def propose_with_optuna(sampler_type, space, seed):
    """Yield genotypes. The caller sends each one's objective value back."""
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    study = optuna.create_study(sampler=sampler_type(seed=seed))
    while True:
        trial = study.ask()
        genotype = tuple(
            trial.suggest_int(gene.name, 0, gene.size - 1)
            if gene.ordered
            else trial.suggest_categorical(gene.name, range(gene.size))
            for gene in space.genes
        )
        study.tell(trial, (yield space.canonicalize(genotype)))


def propose_from_prior(space, seed):
    rng = np.random.default_rng(seed)
    while True:
        yield space.sample_genotype(rng)


# Each tuner's proposal generator, and the minimum fraction of the latency budget that it trains.
TUNERS: dict[str, tuple[Callable, float]] = {
    "tpe": (partial(propose_with_optuna, optuna.samplers.TPESampler), 0.0),
    "random": (partial(propose_with_optuna, optuna.samplers.RandomSampler), 0.0),
    # Random search with edgenas's prior, which also skips networks far below the budget.
    "prior": (propose_from_prior, _MIN_BUDGET_FRACTION),
}


def run_tuner(name, trial, budget_ms, duration_s, seed):
    """Return the trained network, its architecture, and the number of short trainings."""
    propose, min_budget_fraction = TUNERS[name]
    deadline_s, proposals = time.monotonic() + duration_s, propose(trial.space, seed)
    objectives, candidates, genotype = {}, list[tuple](), next(proposals)
    while time.monotonic() < deadline_s - duration_s / 2 or not candidates:
        if genotype not in objectives:
            architecture = trial.space.get_architecture(genotype)
            budget_fraction = trial.measure_latency_ms(architecture) / budget_ms
            if min_budget_fraction <= budget_fraction <= 1:
                network = trial.create_network(architecture, seed)
                loss = trial.train_network(network, SHORT_EPOCHS, seed=seed).validation.loss
                objectives[genotype] = loss
                candidates.append((loss, network, architecture))
            else:  # a penalty that grows with the latency guides the sampler to the budget
                objectives[genotype] = _PENALTY_LOSS + math.log(budget_fraction)
        genotype = proposals.send(objectives[genotype])
    _, network, architecture = min(candidates, key=lambda candidate: candidate[0])
    trial.run_final_training(network, deadline_s - time.monotonic(), seed + 1)
    return network, architecture, len(candidates)
