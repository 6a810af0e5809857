import numpy as np
import torch

from edgenas.algorithms.darts.derivation import compute_op_scores, derive_network
from edgenas.algorithms.darts.growth import insert_cell_copies
from edgenas.algorithms.darts.weight_transfer import (
    load_inherited_weights,
    serialize_supernet_weights,
)
from edgenas.spaces.darts.layout import NONE, OPS, SKIP
from edgenas.spaces.darts.space import DartsSpace
from tests.support.supernets import INPUT_SIZE, TASK, create_layout, create_supernet_trainer


def test_subnet_matches_the_supernet_on_its_path():
    """Pools are excluded, because only the supernet follows them with batch norm."""
    layout = create_layout("ecopronas")
    layout = layout.replace_live_ops(
        np.broadcast_to(np.arange(len(OPS)) >= SKIP, np.shape(layout.live))
    )
    trainer, images = create_supernet_trainer("ecopronas", layout), torch.rand(4, 3, *INPUT_SIZE)
    space = DartsSpace(layout, trainer.get_logits())
    genotype = space.sample_genotype(np.random.default_rng(0))
    trainer.supernet.path.copy_(torch.from_numpy(space.create_path_mask(genotype)))
    subnet = TASK.build_model(space.get_architecture(genotype))
    load_inherited_weights(subnet, serialize_supernet_weights(trainer.network))
    torch.testing.assert_close(subnet(images), trainer.network(images), atol=1e-4, rtol=1e-4)


def test_derived_network_matches_a_grown_supernet_with_only_its_ops():
    layout = create_layout("ecopronas")
    live = np.zeros(np.shape(layout.live), bool)
    live[..., NONE] = True
    for edge, op in zip([0, 1, 2, 4, 5, 8], [3, 4, 5, 6, 7, 3], strict=True):
        live[:, edge] = np.arange(len(OPS)) == op
    layout, _ = insert_cell_copies(layout.replace_live_ops(live), [3])
    layout, _ = insert_cell_copies(layout, [3])  # so that cell IDs differ from indices
    trainer, images = create_supernet_trainer("ecopronas", layout), torch.rand(4, 3, *INPUT_SIZE)
    trainer.network(images)  # updates the running statistics
    spec = derive_network(layout, compute_op_scores(layout, trainer.get_logits()), None)
    subnet = TASK.build_model(spec)
    load_inherited_weights(subnet, serialize_supernet_weights(trainer.network))
    torch.testing.assert_close(subnet.eval()(images), trainer.network.eval()(images))
