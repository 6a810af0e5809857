"""Fitting the latency of each supernet op on this device, by timing whole networks.

Timing an op alone would miss the runtime's fusions and its layout conversions between layers.
"""

import numpy as np

from edgenas.algorithms.darts.budget import LatencyBudget
from edgenas.algorithms.darts.config import SupernetSearchConfig
from edgenas.algorithms.darts.initial_layout import create_initial_layout
from edgenas.core.errors import EdgenasError
from edgenas.core.records import Architecture, ImageSize, Latency
from edgenas.measurement.cost_model import WorkloadLatencyModel
from edgenas.spaces.darts.layout import OPS, Layout
from edgenas.spaces.darts.space import DartsSpace
from edgenas.workflows.search.build_budget import require_time_for_builds
from edgenas.workflows.search.preflight import Preflight

_SAMPLE_COUNT, _TENSORRT_SAMPLE_COUNT, _MIN_SAMPLE_COUNT = 16, 8, 4
_MAX_TIME_FRACTION = 0.15
_MIN_BUILDS = _MIN_SAMPLE_COUNT + 3  # including those of the derived networks
# A limit that no network meets, under which the budget derives the fastest network.
_UNREACHABLE_LIMIT_MS = 1e-6


def fit_op_latencies(
    preflight: Preflight, config: SupernetSearchConfig, input_size: ImageSize, limit_ms: float
) -> LatencyBudget:
    """Return the fitted latency model. Raises if the supernet's fastest network is too slow."""
    clock = preflight.clock
    preflight.progress.start_stage("Timing the ops")
    layout = create_initial_layout(config, input_size)
    logits, samples = np.zeros(np.shape(layout.live)), list[tuple[Architecture, float]]()
    max_count = _TENSORRT_SAMPLE_COUNT if preflight.builds_engines else _SAMPLE_COUNT
    deadline_s = clock.elapsed_s + _MAX_TIME_FRACTION * clock.remaining_s

    def measure_sample(architecture: Architecture, careful: bool = False) -> Latency:
        latency = preflight.measure_latency(architecture, careful)
        samples.append((architecture, latency.p50))
        return latency

    def fit_budget(limit_ms: float) -> LatencyBudget:
        model = WorkloadLatencyModel(DartsSpace(layout, logits), samples)
        model.fit([], np.empty(0))
        coefficients_ms = model.latency_coefficients_ms.tolist()
        return LatencyBudget(
            limit_ms=limit_ms, coefficients_ms=coefficients_ms, max_skips=config.max_skips
        )

    while len(samples) < max_count and (
        len(samples) < _MIN_SAMPLE_COUNT or clock.elapsed_s < deadline_s
    ):
        gpu = measure_sample(_sample_architecture(layout, len(samples))).gpu
        if preflight.builds_engines and gpu and len(samples) == 1:
            require_time_for_builds(clock.limit_s, gpu.build_s, _MIN_BUILDS)
        preflight.progress.set_progress(len(samples) / max_count)
    if min(latency_ms for _, latency_ms in samples) > limit_ms:
        fastest = (
            fit_budget(_UNREACHABLE_LIMIT_MS)
            .derive_within_limit(layout, logits)
            .model_dump(mode="json")
        )
        if (fastest_ms := measure_sample(fastest, careful=True).p50) > limit_ms:
            raise EdgenasError(
                f"No network of {len(layout.cells)} cells and {layout.channels} channels can meet "
                f"the latency budget: the fastest takes {fastest_ms:.3g} ms on "
                f"{preflight.executor.conditions.device}, over the limit of {limit_ms:.3g} ms. "
                "Lower --cells or --channels, or use the default search, whose networks are "
                "several times faster."
            )
    return fit_budget(limit_ms)


def _sample_architecture(layout: Layout, seed: int) -> Architecture:
    """Bias each sample towards another op, which separates the ops' latencies.

    Samples with a single op would miss the cost of mixing ops.
    """
    rng = np.random.default_rng(seed)
    bias = rng.normal(size=len(OPS)) + 2 * (np.arange(len(OPS)) == 1 + seed % (len(OPS) - 1))
    space = DartsSpace(layout, bias + 2 * rng.normal(size=np.shape(layout.live)))
    return space.get_architecture(space.sample_genotype(rng))
