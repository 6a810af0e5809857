"""A supernet search in a run: training the supernet, and deriving one network from it."""

import numpy as np

from edgenas.algorithms.darts.budget import LatencyBudget
from edgenas.algorithms.darts.config import SUPERNET_CONFIGS, SupernetSearchConfig
from edgenas.algorithms.darts.derivation import compute_op_scores, derive_network
from edgenas.algorithms.darts.records import SupernetSearchSetup
from edgenas.core.errors import EdgenasError
from edgenas.core.files import write_json
from edgenas.core.records import Architecture, ImageSize, JsonObject
from edgenas.device.profiles import Profile
from edgenas.execution.jobs import SupernetJob
from edgenas.runs.directory import GENOTYPE_NAME
from edgenas.runs.events import (
    DerivedEvent,
    SupernetEpochEvent,
    SupernetEvent,
    SupernetSearchedEvent,
)
from edgenas.spaces.darts.layout import OPS, Layout, list_edges
from edgenas.tasks.network_task import NetworkTask
from edgenas.tasks.registry import create_task
from edgenas.tasks.spec import TaskSpec
from edgenas.workflows.candidate_training import CandidateTrainer
from edgenas.workflows.checkpoints import CheckpointStore
from edgenas.workflows.job_factory import SUPERNET_STEM
from edgenas.workflows.recorder import RunRecorder
from edgenas.workflows.settings import SearchSettings

# Warn if the time allowed less than this fraction of the configured steps.
_WARNING_THRESHOLD = 0.9
_MAX_DERIVATION_ATTEMPTS = 6
_LATENCY_SAFETY_FACTOR = 0.99


def create_supernet_config(settings: SearchSettings, profile: Profile) -> SupernetSearchConfig:
    """Override the algorithm's defaults with the profile's sizes, and then with the options."""
    options = settings.model_dump(include={"epochs", "cells", "channels", "batch_size"})
    overrides = {name: value for name, value in options.items() if value}
    is_cultural = settings.algorithm == "ca-nas"
    if is_cultural:  # its --epochs applies to the candidates
        overrides.pop("epochs", None)
    if not (settings.preset or "epochs" in overrides):
        overrides = profile.search.supernet.model_dump(exclude_none=True) | overrides
    overrides |= {"mirrors": settings.preset is not None, "samples_networks": is_cultural}
    defaults = SUPERNET_CONFIGS["ecopronas" if is_cultural else settings.algorithm]
    return defaults.model_copy(update=overrides)


def require_supernet_support(spec: TaskSpec) -> None:
    """Raise unless the task has a fixed head on the last feature map, which a supernet can feed."""
    task = create_task(spec)
    has_fixed_head = isinstance(task, NetworkTask) and task.create_head_space(1) is None
    if not has_fixed_head or spec.backbone_requirements.output_strides:
        raise EdgenasError(
            f"The task {spec.name} does not support a supernet search. Use --algorithm ca-nas with "
            "--space edge or timm."
        )


class SupernetStage:
    def __init__(
        self,
        recorder: RunRecorder,
        trainer: CandidateTrainer,
        config: SupernetSearchConfig,
        budget: LatencyBudget | None,
    ) -> None:
        self._recorder, self._trainer = recorder, trainer
        self._config, self._budget = config, budget

    def train_supernet(self, input_size: ImageSize, time_fraction: float) -> SupernetSearchedEvent:
        """Run the supernet search in `time_fraction` of the remaining time, unless it has run."""
        recorder, journal, config = self._recorder, self._recorder.journal, self._config
        if searched := journal.find(SupernetSearchedEvent):
            return searched
        recorder.begin_stage(f"Searching with {config.algorithm}")
        plan = recorder.record_once(
            SupernetEvent,
            lambda: SupernetEvent(
                protocol=config.model_dump(),
                seconds=recorder.clock.get_time_slice_s(time_fraction),
                ops=list(OPS),
                edges=list(list_edges(config.nodes)),
            ),
        )
        setup = SupernetSearchSetup(
            config=SupernetSearchConfig(**plan.protocol),
            input_size=input_size,
            budget=self._budget,
            seed=self._trainer.jobs.settings.seed,
            seconds=plan.seconds,
        )

        def on_epoch(event: SupernetEpochEvent) -> None:
            # After a stop, the epochs since the last checkpoint are repeated.
            key = {"epoch": event.epoch, "phase": event.phase}
            recorder.record_once(SupernetEpochEvent, lambda: event, **key)

        checkpoints = CheckpointStore(journal, {"supernet": config.algorithm}, None)
        job = checkpoints.attach_latest_checkpoint(
            SupernetJob(task=self._trainer.jobs.spec, setup=setup)
        )
        summary = f"the {config.algorithm} supernet"
        callbacks = self._trainer.create_callbacks(summary, checkpoints, on_epoch)
        result = self._trainer.queue.executor.run(job, callbacks)
        self._show_warnings(result.step_fraction, len(result.layout.cells))
        file = None
        if result.weights:
            file = journal.directory.save_tensors(SUPERNET_STEM, result.weights)
        fields = result.model_dump(mode="json", exclude={"weights"})
        return recorder.record(SupernetSearchedEvent(**fields, file=file))

    def derive_network(
        self, searched: SupernetSearchedEvent, overrides: JsonObject
    ) -> DerivedEvent:
        """Derive a network whose measured latency meets any budget.

        `overrides` replace fields of its architecture.
        """
        journal, budget = self._recorder.journal, self._budget
        layout, logits = Layout(**searched.layout), np.array(searched.logits)
        if budget is None:
            scores = compute_op_scores(layout, logits)
            network = derive_network(layout, scores, self._config.max_skips)
            architecture = network.model_dump(mode="json") | overrides
            return journal.find(DerivedEvent) or self._measure_derived(architecture, None)
        limit_ms = budget.limit_ms
        recorded_attempts = reversed(list(journal.find_all(DerivedEvent)))
        for _ in range(_MAX_DERIVATION_ATTEMPTS):
            network = budget.derive_within_limit(layout, logits)
            predicted_ms = budget.predict_latency_ms(network)
            architecture = network.model_dump(mode="json") | overrides
            event = next(recorded_attempts, None) or self._measure_derived(
                architecture, predicted_ms
            )
            if event.latency.p50 <= limit_ms:
                return event
            if predicted_ms > budget.limit_ms:  # this is already the fastest network
                break
            # The model underestimated this network, so lower the target by the same factor.
            target_ms = _LATENCY_SAFETY_FACTOR * predicted_ms * limit_ms / event.latency.p50
            budget = budget.model_copy(update={"limit_ms": target_ms})
        path = journal.directory.path / GENOTYPE_NAME
        write_json(path, architecture)
        raise EdgenasError(
            f"No network from the supernet met the latency budget: the last took "
            f"{event.latency.p50:.3g} ms, over the limit of {limit_ms:.3g} ms. `edgenas train "
            f"{path}` trains that one. Or search again with fewer --cells or --channels."
        )

    def _measure_derived(
        self, architecture: Architecture, predicted_ms: float | None
    ) -> DerivedEvent:
        recorder = self._recorder
        recorder.begin_stage("Timing the derived network")
        start_s = recorder.clock.elapsed_s
        job = self._trainer.jobs.create_measure_job(architecture, careful=True)
        measurement = self._trainer.queue.executor.run(job)
        event = DerivedEvent(
            architecture=architecture,
            predicted_ms=predicted_ms,
            cost_s=recorder.clock.elapsed_s - start_s,
            **measurement.model_dump(),
        )
        return recorder.record(event)

    def _show_warnings(self, step_fraction: float, cell_count: int) -> None:
        progress = self._recorder.progress
        if step_fraction < _WARNING_THRESHOLD:
            progress.show_warning(
                f"There was time for {100 * step_fraction:.2g}% of the supernet's steps. For all "
                "of them, pass a longer --time, or lower --cells, --channels or --max-images."
            )
        if cell_count < self._config.max_cells:
            limits = "the time or the parameters"
            if self._budget:
                limits = f"the latency budget, {limits}"
            progress.show_warning(
                f"Growth ended at {cell_count} of {self._config.max_cells} cells, given {limits}."
            )
