"""Pickling requests and messages, so that the scheduler forwards bytes and imports no job type."""

import io
import pickle
from typing import Any

import numpy as np


class _PortablePickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """Pickle NumPy scalars as Python's, because a board's NumPy 1 may not load NumPy 2's."""
        if isinstance(value, np.generic):
            return type(value.item()), (value.item(),)
        return NotImplemented


def serialize(value: Any) -> bytes:
    buffer = io.BytesIO()
    _PortablePickler(buffer, protocol=5).dump(value)
    return buffer.getvalue()


def deserialize(content: bytes) -> Any:
    """Unpickle `content`. It must come from a cluster member, which can already run any code."""
    return pickle.loads(content)
