"""Pickling between machines that have different versions of NumPy."""

import numpy as np

from edgenas.execution.cluster.transport.serialization import deserialize, serialize


def test_serialize_converts_numpy_scalars():
    content = serialize({"seconds": np.float64(2), "steps": [np.int64(3)]})
    assert b"numpy" not in content
    assert deserialize(content) == {"seconds": 2.0, "steps": [3]}
