"""The top-level stages of each request. A resumed command skips those that it had completed."""

from pathlib import Path

from edgenas.core.errors import EdgenasError
from edgenas.core.records import Architecture, Measurement
from edgenas.execution.jobs import MeasureJob
from edgenas.runs.directory import RunDirectory
from edgenas.spaces.registry import parse_architecture
from edgenas.tasks.registry import create_task
from edgenas.workflows.backbones import require_backbone
from edgenas.workflows.context import CommandInputs, RunContext, open_started_run, start_new_run
from edgenas.workflows.final_training import FinalTraining
from edgenas.workflows.job_factory import BACKBONE_STEM
from edgenas.workflows.search.driver import run_search
from edgenas.workflows.settings import SearchSettings


def run_stages(inputs: CommandInputs) -> None:
    request = inputs.request
    if isinstance(request.settings, SearchSettings):
        context = run_search(inputs, request.settings)
    elif request.architecture is not None:
        context = _train_fixed_architecture(inputs, request.architecture)
    else:
        context = open_started_run(inputs)
        candidate = context.recorder.state.get_candidate(request.candidate)
        final_training = FinalTraining(context.recorder, context.trainer)
        final_training.train_candidate(candidate, request.settings.epochs)
    context.recorder.finish()


def _train_fixed_architecture(inputs: CommandInputs, architecture: Architecture) -> RunContext:
    request, journal, measurement = inputs.request, inputs.journal, None
    architecture = create_task(inputs.create_spec()).complete_architecture(architecture)
    if journal.state.start:
        context = open_started_run(inputs)
    else:
        if request.settings.latency_budget:  # a network that misses it leaves no run
            measurement = _measure_network(inputs, architecture)
        backbone_file = None
        if request.encoder:  # a copy, so that the run is self-contained
            source_run, file_name = request.encoder
            tensors = RunDirectory(Path(source_run)).read_tensors(file_name)
            backbone_file = journal.directory.save_tensors(BACKBONE_STEM, tensors)
        elif "backbone" in architecture:
            require_backbone(architecture["backbone"], inputs.host_guard, inputs.progress)
        input_size = parse_architecture(architecture).input_size
        context = start_new_run(inputs, [input_size], encoder=backbone_file)
    final_training = FinalTraining(context.recorder, context.trainer)
    if not journal.state.candidates:
        # The final splits may have changed the task's head, so the counts are taken again.
        counted = _measure_network(inputs, architecture, timed=measurement is None)
        for warning in counted.warnings:
            inputs.progress.show_warning(warning)
        if measurement:
            counted = counted.model_copy(update={"latency": measurement.latency})
        parent, epochs = context.start.encoder, request.settings.epochs
        final_training.add_only_candidate(architecture, counted, parent, epochs)
    final_training.train_only_candidate(request.settings.epochs)
    return context


def _measure_network(
    inputs: CommandInputs, architecture: Architecture, timed: bool = True
) -> Measurement:
    """Count the network, and time it if `timed` and the request calls for it.

    Raises EdgenasError if a latency exceeds the request's budget.
    """
    budget_ms, executor = inputs.request.settings.latency_budget, inputs.executor
    timed = timed and inputs.request.measures_latency
    if timed:
        inputs.progress.start_stage("Timing the network")
    measurement = executor.run(
        MeasureJob(task=inputs.create_spec(), architecture=architecture, timed=timed, careful=True)
    )
    if budget_ms and measurement.latency and measurement.latency.p50 > budget_ms:
        raise EdgenasError(
            f"The network takes {measurement.latency.p50:.3g} ms on {executor.conditions}, over "
            f"the --latency-budget of {budget_ms:g} ms. Choose a smaller network or --image-size, "
            "or pass a larger budget."
        )
    return measurement
