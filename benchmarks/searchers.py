"""CA-NAS and its baselines on an nb201.Task.

Each searcher returns the distinct feasible genotypes that it evaluated, in order. A repeated or
infeasible genotype does not count as an evaluation.
"""

import numpy as np
import optuna
from pymoo.algorithms.moo.nsga2 import NSGA2
from pymoo.core.mutation import Mutation
from pymoo.core.problem import Problem as PymooProblem
from pymoo.core.termination import NoTermination
from pymoo.operators.crossover.ux import UniformCrossover
from pymoo.operators.sampling.rnd import IntegerRandomSampling

from edgenas.algorithms.cultural.api import run_to_completion
from edgenas.algorithms.cultural.problem import Problem
from edgenas.algorithms.cultural.search import CulturalSearch
from edgenas.core.records import Gene, Genotype

POPULATION_SIZE = 10  # both NSGA-II implementations do better with this than with their defaults
PROBES_PER_EVALUATION = 5
_MAX_ASKS_PER_EVALUATION = 20
_INFEASIBLE_OBJECTIVES = (100.0, 1000.0)  # worse than any feasible cell's


def run_ca_nas(task, evaluation_count, seed, is_informed, **options):
    """Search as `cultural_search` does. An informed search has descriptors and latency probes."""
    genes = [Gene(str(edge), size, ordered=False) for edge, size in enumerate(task.choices)]
    problem = Problem(genes, describe=task.compute_descriptors if is_informed else None)
    individuals = run_to_completion(
        CulturalSearch(problem, latency_budget_ms=task.budget_ms, seed=seed, **options),
        error=lambda genotype: task.get_objectives(genotype)[0],
        latency_ms=lambda genotype: (task.get_objectives(genotype) or (None, None))[1],
        evaluations=evaluation_count,
        latency_probes=PROBES_PER_EVALUATION * evaluation_count if is_informed else 0,
    )
    return [individual.genotype for individual in individuals]


def run_random_search(task, evaluation_count, seed):
    rng, evaluated = np.random.default_rng(seed), dict[Genotype, None]()
    while len(evaluated) < evaluation_count:
        if task.get_objectives(genotype := tuple(rng.integers(task.choices).tolist())):
            evaluated[genotype] = None
    return list(evaluated)


def run_optuna_tpe(task, evaluation_count, seed):
    return _run_optuna(task, evaluation_count, optuna.samplers.TPESampler(seed=seed))


def run_optuna_nsga2(task, evaluation_count, seed):
    sampler = optuna.samplers.NSGAIISampler(population_size=POPULATION_SIZE, seed=seed)
    return _run_optuna(task, evaluation_count, sampler)


def _run_optuna(task, evaluation_count, sampler):
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    study = optuna.create_study(directions=["minimize", "minimize"], sampler=sampler)
    evaluated: dict[Genotype, None] = {}
    for _ in range(_MAX_ASKS_PER_EVALUATION * evaluation_count):
        trial = study.ask()
        genotype = tuple(
            trial.suggest_categorical(str(edge), range(size))
            for edge, size in enumerate(task.choices)
        )
        objectives = task.get_objectives(genotype)
        study.tell(trial, objectives or _INFEASIBLE_OBJECTIVES)
        if objectives:
            evaluated[genotype] = None
        if len(evaluated) == evaluation_count:
            break
    return list(evaluated)


class _SingleGeneMutation(Mutation):
    def _do(self, problem, X, random_state, **_):
        X, rows = X.astype(int), np.arange(len(X))
        genes = random_state.integers(problem.n_var, size=len(X))
        sizes = problem.xu.astype(int)[genes] + 1
        X[rows, genes] = (X[rows, genes] + random_state.integers(1, sizes)) % sizes
        return X


def run_pymoo_nsga2(task, evaluation_count, seed):
    evaluated: dict[Genotype, None] = {}

    class TableProblem(PymooProblem):
        def _evaluate(self, X, out):
            genotypes = list(map(tuple, X.astype(int).tolist()))
            evaluated.update(dict.fromkeys(filter(task.get_objectives, genotypes)))
            out["F"] = np.array(
                [task.get_objectives(genotype) or _INFEASIBLE_OBJECTIVES for genotype in genotypes]
            )
            out["G"] = np.array([[genotype not in evaluated] for genotype in genotypes], float)

    max_values = np.array(task.choices) - 1
    algorithm = NSGA2(
        POPULATION_SIZE,
        IntegerRandomSampling(),
        crossover=UniformCrossover(),
        mutation=_SingleGeneMutation(),
    )
    problem = TableProblem(len(max_values), n_obj=2, n_ieq_constr=1, xl=0, xu=max_values)
    algorithm.setup(problem, termination=NoTermination(), seed=seed)
    while len(evaluated) < evaluation_count:
        algorithm.next()
    return list(evaluated)[:evaluation_count]


BASELINES = {
    "Random search": run_random_search,
    "Optuna TPE": run_optuna_tpe,
    "Optuna NSGA-II": run_optuna_nsga2,
    "pymoo NSGA-II": run_pymoo_nsga2,
}
