"""One predictor per task: the pre- and post-processing around a bundle's graphs."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ..bundle_source import BundleSource, read_manifest
from ..registry import get_predictor_class, get_task_name

if TYPE_CHECKING:
    from .base import Predictor


def load_predictor(
    bundle: BundleSource, runtime: str | None = None, latency_budget_ms: float | None = None
) -> Predictor:
    """Open a bundle directory or an InMemoryBundle with its task's predictor."""
    predictor_class = get_predictor_class(get_task_name(read_manifest(bundle)))
    predictor: Predictor = predictor_class(
        bundle, runtime=runtime, latency_budget_ms=latency_budget_ms
    )
    return predictor
