"""Resolves a bundle's task to its predictor class, which is imported on first use."""

from __future__ import annotations

import importlib
from typing import Any, Mapping

from .errors import EdgenasError

PREDICTORS = {
    "classification": ".predictors.classifier:Classifier",
    "captioning": ".predictors.captioner:Captioner",
}
"""Each task's Predictor as "module:Class", absolute or relative to this package.

The class takes `(bundle, runtime=, latency_budget_ms=)`, and its attribute `graph_names` lists
the stems of its .onnx and .engine files.
"""


def get_task_name(manifest: Mapping[str, Any]) -> str:
    return str(manifest.get("task", "classification"))  # the earliest bundles stored no task


def get_predictor_class(task: str) -> Any:
    """Import and return the class that `PREDICTORS` registers for `task`."""
    if task not in PREDICTORS:
        raise EdgenasError(
            f"The bundle's task {task!r} is unknown; this runner supports {', '.join(PREDICTORS)}. "
            "Upgrade edgenas, or use the bundle's run.py."
        )
    module_name, class_name = PREDICTORS[task].split(":")
    return getattr(importlib.import_module(module_name, __package__), class_name)


def list_graph_names(manifest: Mapping[str, Any]) -> list[str]:
    """Return the names of the graphs in the bundle that `manifest` describes."""
    predictor_class = get_predictor_class(get_task_name(manifest))
    names = [*getattr(predictor_class, "graph_names", ()), *manifest.get("calls_per_image", ())]
    return list(dict.fromkeys(names))
