import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from edgenas.data.augmentation import Augmentation
from edgenas.training.model import Network
from edgenas.training.optimizers.coverage import require_optimizer_coverage
from edgenas.training.recipes import FineTuningRecipe, Recipe, select_batch_size
from tests.support.networks import BLOCKS, build_test_network
from tests.support.training import SMALL_ARCHITECTURE, create_gradient_examples


class DenseHead(nn.Module):
    """The attributes' order differs from the data flow: `norm` follows `hidden`, not `predict`."""

    def __init__(self, channels):
        super().__init__()
        self.hidden = nn.Conv2d(channels, channels, 3, padding=1, bias=False)
        self.predict = nn.Conv2d(channels, channels, 1)
        self.norm = nn.BatchNorm2d(channels)
        self.residual = nn.Sequential(nn.Conv2d(channels, channels, 1), nn.BatchNorm2d(channels))
        self.upsample = nn.ConvTranspose2d(channels, channels, 2, 2)
        self.position = nn.Parameter(torch.zeros(1, channels, 1, 1))
        nn.init.zeros_(self.residual[0].weight)

    def forward(self, x):
        x = self.norm(self.hidden(x + self.position)).relu()
        return self.predict(self.upsample(x + self.residual(x)))


class DenseHeadBuilder:
    def get_head_strides(self, config):
        return ()

    def build_head(self, channels, config):
        return DenseHead(*channels)


def list_parameter_names(model, optimizer):
    names = {parameter: name for name, parameter in model.named_parameters()}
    return [names[parameter] for group in optimizer.param_groups for parameter in group["params"]]


@pytest.mark.parametrize("block", BLOCKS)
def test_recipe_gives_muon_all_convolutions_of_a_classifier_in_order(block):
    network = build_test_network(block)
    muon, adamw = Recipe().create_optimizers(network, "off", 100)
    ranks = {name: parameter.ndim for name, parameter in network.named_parameters()}
    assert list_parameter_names(network, muon) == [name for name in ranks if ranks[name] == 4]
    assert list_parameter_names(network, adamw) == [name for name in ranks if ranks[name] != 4]


def test_recipe_gives_muon_only_the_normalized_nonzero_convolutions_of_a_head():
    network = Network(SMALL_ARCHITECTURE, DenseHeadBuilder())
    weights = network.dump_weights()
    muon, _ = Recipe().create_optimizers(network, "off", 100)
    head_names = [name for name in list_parameter_names(network, muon) if name.startswith("head")]
    assert head_names == ["head.hidden.weight"]
    assert network.training and network.dump_weights() == weights


@pytest.mark.parametrize("recipe", [Recipe(), FineTuningRecipe()])
def test_recipe_updates_every_head_parameter_to_finite_values(recipe):
    network = Network(SMALL_ARCHITECTURE, DenseHeadBuilder())
    optimizers = recipe.create_optimizers(network, "off", 100)
    require_optimizer_coverage(network, optimizers)
    initial_weights = {name: tensor.clone() for name, tensor in network.head.named_parameters()}
    images = torch.rand(4, 3, 12, 12, generator=torch.Generator().manual_seed(0))
    network(images).square().mean().backward()
    for optimizer in optimizers:
        optimizer.step()
    for name, parameter in network.head.named_parameters():
        assert parameter.isfinite().all()
        # Batch norm cancels the bias before it, and its scale has no effect on a zero input.
        if name not in ("residual.0.bias", "residual.1.weight"):
            assert not torch.equal(parameter, initial_weights[name]), name


def test_recipe_initializes_only_hidden_convolutions_to_the_identity():
    network = Network(SMALL_ARCHITECTURE, DenseHeadBuilder())
    head, prediction_weight = network.head, network.head.predict.weight.clone()
    Recipe().initialize(network, create_gradient_examples(8, 0))
    x = torch.rand(1, 16, 5, 5)
    torch.testing.assert_close(head.hidden(x), x)
    assert torch.equal(head.predict.weight, prediction_weight)
    assert not head.residual[0].weight.any()


def test_strengthen_augmentation_keeps_mirroring_and_stops_at_the_last_level():
    recipe, augmentation = Recipe(), Augmentation(shift=1 / 32, mirror=True)
    for _ in range(5):
        augmentation = recipe.strengthen_augmentation(augmentation)
    assert augmentation == Augmentation(shift=1 / 8, erase=1 / 2, mirror=True)


@pytest.mark.parametrize(
    ("total_images", "train_count", "expected"),
    [(1e6, 50_000, 256), (10_000, 50_000, 64), (1e6, 1100, 64), (100, 50, 32), (100, 20, 20)],
)
def test_select_batch_size_leaves_enough_steps(total_images, train_count, expected):
    assert select_batch_size(256, total_images, train_count) == expected


@given(st.integers(4, 40), st.integers(4, 40), st.integers(0, 99))
def test_fine_tuning_zoom_stays_inside_the_image_and_preserves_order(height, width, seed):
    augmentation, rng = Augmentation(zoom=FineTuningRecipe.zoom), np.random.default_rng(seed)
    indices = augmentation.sample(8, (height, width), rng).indices[:, 0]
    for positions, side in zip(np.split(indices, [height], axis=1), (height, width), strict=True):
        assert 0 <= positions.min() <= positions.max() < side
        assert (np.ptp(positions, axis=1) >= 0.6 * side - 2).all()
        assert (positions[:, 0] <= positions[:, -1]).all()
