"""The order of a search's stages. A resumed search skips those that it had completed."""

import numpy as np

from edgenas.algorithms.darts.budget import LatencyBudget
from edgenas.core.errors import EdgenasError
from edgenas.execution.jobs import Executor
from edgenas.runs.events import (
    BaselineEvent,
    BuildCosts,
    DerivedEvent,
    DistillationPlanEvent,
    SearchStartEvent,
    SubnetSearchEvent,
)
from edgenas.spaces.base import Space
from edgenas.spaces.darts.layout import Layout
from edgenas.spaces.darts.space import DartsSpace
from edgenas.spaces.pretrained.names import is_pretrained_space, parse_backbone_names
from edgenas.workflows.backbones import require_backbone
from edgenas.workflows.candidate_training import CandidateTrainer
from edgenas.workflows.context import CommandInputs, RunContext, open_started_run, start_new_run
from edgenas.workflows.final_training import FinalTraining
from edgenas.workflows.presets import PRESETS
from edgenas.workflows.recorder import RunRecorder
from edgenas.workflows.search.build_budget import BuildBudget
from edgenas.workflows.search.distillation import plan_distillation, train_teacher
from edgenas.workflows.search.exploration import Explorer
from edgenas.workflows.search.op_latency import fit_op_latencies
from edgenas.workflows.search.preflight import Preflight
from edgenas.workflows.search.probing import Prober
from edgenas.workflows.search.selection import Selector
from edgenas.workflows.search.space_selection import SpaceChoice, create_space, select_space
from edgenas.workflows.search.state import SearchState
from edgenas.workflows.search.supernet import (
    SupernetStage,
    create_supernet_config,
    require_supernet_support,
)
from edgenas.workflows.search.time_budget import FINAL_TRAINING_FRACTION, TimeBudget
from edgenas.workflows.settings import SearchSettings

# With no final training, this fraction of the time remains to time and score the winner.
_NO_FINAL_TRAINING_RESERVE = 0.15


def run_search(inputs: CommandInputs, settings: SearchSettings) -> RunContext:
    """Run a search up to and including its winner's final training."""
    if settings.uses_supernet:
        return _run_supernet_search(inputs, settings)
    latency = inputs.request.profile.latency
    width_multiple = latency.width_multiple[latency.precision]
    if start := inputs.journal.state.start:
        assert start.space is not None
        space = create_space(start.space, inputs.create_spec(), start.input_sizes, width_multiple)
        context = open_started_run(inputs)
    else:
        context, space = _start_cultural_search(inputs, settings, width_multiple)
    run_cultural_search(context.recorder, context.trainer, settings, space, context.start)
    return context


def run_cultural_search(
    recorder: RunRecorder,
    trainer: CandidateTrainer,
    settings: SearchSettings,
    space: Space,
    start: SearchStartEvent,
    supernet_file: str | None = None,
) -> None:
    """Explore `space`, select the winner, and give it its final training."""
    if recorder.state.winner_id is None:
        state = _restore_search_state(recorder, settings, space, start, trainer.jobs.train_count)
        prober = Prober(recorder, trainer.jobs, trainer.queue, state)
        explorer = Explorer(recorder, trainer, prober, state, settings, supernet_file)
        selector = Selector(recorder, trainer, prober, state)
        explorer.explore()
        selector.run_successive_halving(fill_time=not (settings.epochs or settings.evaluations))
        if (winner := selector.select_verified_winner()) is None:
            explorer.evaluate_fastest()
            winner = selector.select_verified_winner()
        if winner is None:
            raise EdgenasError(
                "No candidate both trained and met the budget when it was measured again. Raise "
                f"--latency-budget a little. The run is {recorder.journal.directory.path}."
            )
        if state.baseline_families:
            recorder.record_once(BaselineEvent, lambda: selector.compare_with_baseline(winner))
        if state.baseline_families and trainer.jobs.spec.supports_distillation:
            remaining_s, train_count = recorder.clock.remaining_s, trainer.jobs.train_count
            recorder.record_once(
                DistillationPlanEvent,
                lambda: plan_distillation(state, winner, remaining_s, train_count),
            )
        recorder.record_winner(winner)
    if settings.final_epochs != 0:
        train_teacher(recorder, trainer, settings.final_epochs)
        final_training = FinalTraining(recorder, trainer)
        final_training.train_candidate(recorder.state.get_candidate(), settings.final_epochs)


def _start_cultural_search(
    inputs: CommandInputs, settings: SearchSettings, width_multiple: int
) -> tuple[RunContext, Space]:
    assert inputs.new_dataset is not None
    preflight, typical_size = _create_preflight(inputs), inputs.new_dataset.typical_size
    name, reason = SpaceChoice(settings.space)
    if name == "auto":
        train_count = len(inputs.dataset.train.paths)
        name, reason = select_space(preflight, typical_size, train_count, settings.latency_limit_ms)
        inputs.progress.show_info(f"Searching --space {name}, as {reason}.")
    if is_pretrained_space(name):
        backbones = parse_backbone_names(name)
        name = f"timm:{','.join(backbones)}"
        for backbone in backbones:
            require_backbone(backbone, inputs.host_guard, inputs.progress)
    input_sizes = preflight.spec.list_input_sizes(
        typical_size, pretrained=is_pretrained_space(name)
    )
    space = create_space(name, preflight.spec, input_sizes, width_multiple)
    earlier = inputs.executor.list_earlier_latencies() if preflight.builds_engines else []
    builds = preflight.check_budgets(space, settings)
    context = start_new_run(
        inputs, input_sizes, space=name, space_reason=reason, builds=builds, earlier=earlier
    )
    return context, space


def _restore_search_state(
    recorder: RunRecorder,
    settings: SearchSettings,
    space: Space,
    start: SearchStartEvent,
    train_count: int,
) -> SearchState:
    clock, builds = recorder.clock, None
    if start.builds:
        builds = BuildBudget(clock.limit_s, start.builds.build_s, start.builds.spent_s)
    has_baselines = bool(space.list_baseline_genotypes())
    time_budget = TimeBudget(
        clock, train_count, settings.final_epochs, start.elapsed_s, builds, has_baselines
    )
    state = SearchState(space, settings.latency_limit_ms, settings.seed, time_budget, start.earlier)
    for event in recorder.journal.events:
        state.apply_event(event)
    return state


def _run_supernet_search(inputs: CommandInputs, settings: SearchSettings) -> RunContext:
    config = create_supernet_config(settings, inputs.request.profile)
    if inputs.new_dataset is None:
        context = open_started_run(inputs)
    else:
        preflight, op_prices = _create_preflight(inputs), None
        require_supernet_support(preflight.spec)
        sizes = preflight.spec.list_input_sizes(inputs.new_dataset.typical_size, pretrained=False)
        if limit_ms := settings.latency_limit_ms:
            op_prices = fit_op_latencies(preflight, config, sizes[-1], limit_ms).model_dump()
        context = start_new_run(
            inputs, sizes, space="darts", space_reason=None, op_prices=op_prices
        )
    start, recorder, trainer = context.start, context.recorder, context.trainer
    budget = LatencyBudget(**start.op_prices) if start.op_prices else None
    stage = SupernetStage(recorder, trainer, config, budget)

    is_cultural = settings.algorithm == "ca-nas"
    has_final_training = settings.final_epochs != 0
    fraction = 1 - (FINAL_TRAINING_FRACTION if has_final_training else _NO_FINAL_TRAINING_RESERVE)
    searched = stage.train_supernet(
        start.input_sizes[-1], fraction / 2 if is_cultural else fraction
    )
    overrides = PRESETS[settings.preset].network if settings.preset else {}
    derived = stage.derive_network(searched, overrides)
    if is_cultural:
        layout, logits = Layout(**searched.layout), np.array(searched.logits)
        space = DartsSpace(layout, logits, derived.architecture)
        subnet_start = recorder.record_once(
            SubnetSearchEvent, lambda: _create_subnet_search_event(derived, inputs.executor)
        )
        run_cultural_search(recorder, trainer, settings, space, subnet_start, searched.file)
        return context
    final_training = FinalTraining(recorder, trainer)
    if not recorder.state.candidates:
        final_training.add_only_candidate(
            derived.architecture, derived.measurement, searched.file, settings.final_epochs
        )
    final_training.train_only_candidate(settings.final_epochs)
    return context


def _create_subnet_search_event(derived: DerivedEvent, executor: Executor) -> SubnetSearchEvent:
    gpu = derived.latency.gpu
    if gpu is None or executor.conditions.runtime != "tensorrt":
        return SubnetSearchEvent(builds=None, earlier=[])
    builds = BuildCosts(build_s=gpu.build_s, spent_s=derived.cost_s)
    return SubnetSearchEvent(builds=builds, earlier=executor.list_earlier_latencies())


def _create_preflight(inputs: CommandInputs) -> Preflight:
    return Preflight(inputs.create_spec(), inputs.executor, inputs.clock, inputs.progress)
