"""Measurements before a search starts. They refuse a budget that no network can meet."""

import math
from dataclasses import dataclass

from edgenas.core.clock import Clock
from edgenas.core.errors import EdgenasError
from edgenas.core.progress import ProgressReporter
from edgenas.core.records import Architecture, Latency
from edgenas.execution.jobs import Executor, MeasureJob
from edgenas.runs.events import BuildCosts
from edgenas.spaces.base import Space
from edgenas.tasks.spec import TaskSpec
from edgenas.workflows.search.build_budget import require_time_for_builds
from edgenas.workflows.settings import SearchSettings


@dataclass(frozen=True)
class Preflight:
    """Its measurements are not recorded, because the run has no `start` event yet."""

    spec: TaskSpec
    executor: Executor
    clock: Clock
    progress: ProgressReporter

    @property
    def builds_engines(self) -> bool:
        return self.executor.conditions.runtime == "tensorrt"

    def measure_latency(self, architecture: Architecture, careful: bool = False) -> Latency:
        job = MeasureJob(task=self.spec, architecture=architecture, careful=careful)
        latency = self.executor.run(job).latency
        assert latency is not None
        return latency

    def check_budgets(self, space: Space, settings: SearchSettings) -> BuildCosts | None:
        """Raise if the latency or time budget is too small. Returns any TensorRT build costs."""
        if not self.builds_engines:
            if settings.latency_budget:
                self._find_latency_within_budget(space, settings)
            return None
        start_s = self.clock.elapsed_s
        self.progress.start_stage("Building a first TensorRT engine")
        gpu = self._find_latency_within_budget(space, settings).gpu
        assert gpu is not None
        require_time_for_builds(settings.time, gpu.build_s)
        return BuildCosts(build_s=gpu.build_s, spent_s=self.clock.elapsed_s - start_s)

    def _find_latency_within_budget(self, space: Space, settings: SearchSettings) -> Latency:
        """Time the space's smallest networks until one meets the limit."""
        limit_ms, fastest_ms = settings.latency_limit_ms or math.inf, math.inf
        for genotype in space.list_smallest_genotypes():
            latency = self.measure_latency(space.get_architecture(genotype))
            if latency.p50 <= limit_ms:
                return latency
            fastest_ms = min(fastest_ms, latency.p50)
        raise EdgenasError(
            f"No network can meet the latency budget of {settings.latency_budget:g} ms, which is "
            f"{limit_ms:.3g} ms after a safety margin: the fastest in the space takes "
            f"{fastest_ms:.3g} ms on {self.executor.conditions.device}. Useful networks take "
            "several times that."
        )
