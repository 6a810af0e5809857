import numpy as np
import torch
from torch import nn

from edgenas.data.loader import BatchLoader, to_network_input
from edgenas.training.batch_norm import has_batch_norm_converged, recalibrate_batch_norm
from tests.support.networks import build_classifier
from tests.support.training import SMALL_ARCHITECTURE, create_gradient_examples


def test_recalibrate_batch_norm_matches_torch_update_bn():
    network, expected = (build_classifier(SMALL_ARCHITECTURE, 2) for _ in range(2))
    examples = create_gradient_examples(12, 0)
    recalibrate_batch_norm(network, examples, BatchLoader(torch.device("cpu")), batch_size=4)
    batches = torch.from_numpy(examples.pixels[np.random.default_rng(0).permutation(12)]).split(4)
    torch.optim.swa_utils.update_bn(map(to_network_input, batches), expected)
    torch.testing.assert_close(network.state_dict(), expected.state_dict())


def test_has_batch_norm_converged_when_the_initial_statistics_weigh_under_a_thousandth():
    norm = nn.BatchNorm2d(1, momentum=0.5)
    assert [has_batch_norm_converged(norm, steps) for steps in (9, 10)] == [False, True]
