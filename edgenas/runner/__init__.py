"""Runs a bundle on Python 3.8 and later, without torch or any other part of edgenas.

Each bundle contains a copy of this package, named `edgenas_runner`.
"""

from __future__ import annotations

from typing import Any

from .errors import EdgenasError

__all__ = ["EdgenasError"]


def __getattr__(name: str) -> Any:
    """Return a predictor class by name. NumPy and Pillow are imported only then."""
    from .registry import PREDICTORS, get_predictor_class

    for task, import_path in PREDICTORS.items():
        if import_path.endswith(f":{name}"):
            return get_predictor_class(task)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
