import numpy as np
import pytest
import torch
from torch import nn

from edgenas.algorithms.darts.growth import (
    count_supernet_parameters,
    insert_cell_copies,
    select_parent_cells,
)
from tests.support.supernets import (
    INPUT_SIZE,
    create_layout,
    create_supernet_trainer,
    prune_randomly,
)


@pytest.mark.slow
def test_new_cells_have_the_planned_size_and_no_effect_before_fading_in():
    layout = prune_randomly(create_layout("ecopronas", 8))
    old = create_supernet_trainer("ecopronas", layout)
    nn.init.normal_(old.supernet.logits)
    parent_indices = select_parent_cells(layout, 10**9, 20, remaining_rounds=9)
    grown_layout, parent_ids = insert_cell_copies(layout, parent_indices)
    new = create_supernet_trainer("ecopronas", grown_layout)
    new.copy_state_from(old, parent_ids)
    assert len(grown_layout.cells) == 10
    assert parent_indices[0] == 1, "the shallowest stage grows first"

    parameter_count = count_supernet_parameters(layout) + new.weight_count - old.weight_count
    assert select_parent_cells(layout, parameter_count, 20, 9) == parent_indices
    assert select_parent_cells(layout, parameter_count - 1, 20, 9) != parent_indices
    assert select_parent_cells(layout, 10**9, 8, 9) == []
    assert select_parent_cells(layout, 10**9, 20, 9, lambda indices: len(indices) < 2) == [1]

    for cell_id, parent_id in parent_ids.items():
        assert np.array_equal(new.get_logits()[cell_id], old.get_logits()[parent_id])
    images = torch.rand(4, 3, *INPUT_SIZE)
    assert not torch.allclose(new.network(images), old.network(images))
    new.supernet.fade.zero_()
    torch.testing.assert_close(new.network(images), old.network(images))
