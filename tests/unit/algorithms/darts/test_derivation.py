import numpy as np
import pytest

from edgenas.algorithms.darts.derivation import derive_wires
from edgenas.spaces.darts.layout import NONE, SKIP


@pytest.mark.parametrize(
    ("max_skips", "expected"),
    [(None, "ski0 ski1 ski0 ski2"), (3, "ski0 sep1 ski0 ski2"), (2, "ski0 sep1 ski0 dil1")],
)
def test_derive_wires_ignores_none_and_retains_the_strongest_skips(max_skips, expected):
    mixture = np.full((5, 8), 0.01)
    mixture[:, NONE], mixture[:, SKIP] = 0.9, [0.5, 0.2, 0.4, 0.02, 0.3]
    mixture[1, 4] = mixture[3, 7] = 0.1
    wires = derive_wires(np.log(mixture), 2, max_skips)
    assert " ".join(f"{op[:3]}{source}" for op, source in wires) == expected
