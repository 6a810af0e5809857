import pytest
from torch import nn
from torch.optim import SGD

from edgenas.training.optimizers.coverage import require_optimizer_coverage


@pytest.fixture
def model():
    return nn.Sequential(nn.Conv2d(3, 4, 1), nn.ConvTranspose2d(4, 4, 1))


def test_coverage_accepts_a_partition_of_the_trainable_parameters(model):
    require_optimizer_coverage(model, [SGD(layer.parameters()) for layer in model])
    model[1].requires_grad_(False)
    require_optimizer_coverage(model, [SGD(model[0].parameters())])


def test_coverage_error_names_missing_and_duplicated_parameters(model):
    optimizers = [SGD(model[0].parameters()), SGD([model[0].bias])]
    expected = r"in no optimizer: 1\.weight, 1\.bias; and in more than one optimizer: 0\.bias\."
    with pytest.raises(ValueError, match=expected):
        require_optimizer_coverage(model, optimizers)
