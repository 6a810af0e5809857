"""The layout with which a search, or a stage of P-DARTS, begins."""

import numpy as np

from edgenas.algorithms.darts.config import SupernetSearchConfig
from edgenas.core.records import ImageSize
from edgenas.spaces.darts.cells import get_reduction_indices
from edgenas.spaces.darts.layout import OPS, Layout, MixedPlan, list_edges


def create_initial_layout(
    config: SupernetSearchConfig,
    input_size: ImageSize,
    depth: int | None = None,
    live: np.ndarray | None = None,
) -> Layout:
    """Return a layout. `depth` defaults to the first stage's, and `live` to all ops."""
    depth = depth or config.get_stage_depth(0)
    cells = []
    for index in range(depth):
        reduces = index in get_reduction_indices(depth)
        table = int(reduces) if config.shares_mixtures else index
        cells.append(MixedPlan(id=index, reduces=reduces, table=table))
    if live is None:
        table_count = 2 if config.shares_mixtures else depth
        live = np.ones((table_count, len(list_edges(config.nodes)), len(OPS)), bool)
    return Layout(
        input_size=input_size,
        channels=config.channels,
        nodes=config.nodes,
        cells=tuple(cells),
        live=live.tolist(),
        rewards=config.adam_learning_rate is None,
        shares_mixtures=config.shares_mixtures,
    )
