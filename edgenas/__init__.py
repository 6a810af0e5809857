"""Find the most accurate vision model that meets a latency budget on this device."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from edgenas.algorithms.cultural.api import cultural_search as cultural_search
    from edgenas.api.backbone import feature_extractor as feature_extractor
    from edgenas.api.captioning.evaluate import evaluate_captioner as evaluate_captioner
    from edgenas.api.captioning.predict import caption as caption
    from edgenas.api.captioning.train import train_captioner as train_captioner
    from edgenas.api.export import export as export
    from edgenas.api.measure import measure as measure
    from edgenas.api.report import write_report as write_report
    from edgenas.api.results import open_run as open_run
    from edgenas.api.search import search as search
    from edgenas.api.train import train as train
    from edgenas.core.errors import EdgenasError as EdgenasError
    from edgenas.runner.cli import predict as predict
    from edgenas.runner.predictors.captioner import Captioner as Captioner
    from edgenas.runner.predictors.classifier import Classifier as Classifier

__version__ = "0.2.0"

# Imported on first use, so that `edgenas --help` and `cultural_search` never import torch.
_EXPORT_MODULES = {
    "Captioner": "runner.predictors.captioner",
    "Classifier": "runner.predictors.classifier",
    "EdgenasError": "core.errors",
    "caption": "api.captioning.predict",
    "cultural_search": "algorithms.cultural.api",
    "evaluate_captioner": "api.captioning.evaluate",
    "export": "api.export",
    "feature_extractor": "api.backbone",
    "measure": "api.measure",
    "open_run": "api.results",
    "predict": "runner.cli",
    "search": "api.search",
    "train": "api.train",
    "train_captioner": "api.captioning.train",
    "write_report": "api.report",
}
__all__ = list(_EXPORT_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _EXPORT_MODULES:
        raise AttributeError(f"module 'edgenas' has no attribute {name!r}")
    return getattr(importlib.import_module(f"edgenas.{_EXPORT_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
