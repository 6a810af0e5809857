import math
from pathlib import Path

import torch

from edgenas.algorithms.darts.config import SupernetSearchConfig
from edgenas.device.profiles import load_profile
from edgenas.runs.event_log import EventLog
from edgenas.runs.events import SupernetEpochEvent, SupernetEvent
from edgenas.runs.state import RunState
from edgenas.training.recipes import DartsRecipe
from edgenas.workflows.presets import PRESETS
from edgenas.workflows.search.supernet import create_supernet_config
from edgenas.workflows.settings import SearchSettings
from tests.support.networks import EVERY_OP, build_classifier

DEMONSTRATION_PATH = Path(__file__).parents[3] / "examples/demonstration.jsonl"


def create_config(**options):
    return create_supernet_config(SearchSettings(**options).apply_preset(), load_profile("cpu"))


def test_presets_override_the_profile_with_the_published_sizes():
    def get_sizes(**options):
        config = create_config(**options)
        return config.cells, config.channels, config.epochs, config.batch_size

    assert get_sizes(preset="darts-cifar10") == (8, 16, 50, 64)
    assert get_sizes(algorithm="darts", epochs=50) == (8, 16, 50, 64)
    assert get_sizes(preset="pdarts-cifar10") == (17, 16, 75, 96)
    assert get_sizes(preset="pdarts-cifar10", channels=4, epochs=3) == (17, 4, 3, 96)
    assert get_sizes(algorithm="darts") == (8, 8, 50, 32)
    assert all(create_config(preset=name).mirrors for name in PRESETS)
    assert not create_config(algorithm="darts").mirrors


def test_darts_preset_recipe_matches_torch_sgd_with_clipping_and_cosine_decay():
    architecture, step_count = EVERY_OP | {"auxiliary": False, "drop_path": 0}, 4
    network, reference = build_classifier(architecture, 3), build_classifier(architecture, 3)
    recipe = DartsRecipe(PRESETS["darts-cifar10"].recipe)
    optimizers = recipe.create_optimizers(network, "off", step_count)
    reference_sgd = torch.optim.SGD(reference.parameters(), 0.025, momentum=0.9, weight_decay=3e-4)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(reference_sgd, step_count)
    parameter_pairs = list(zip(network.parameters(), reference.parameters(), strict=True))
    for step in range(step_count):
        for parameter, reference_parameter in parameter_pairs:
            parameter.grad = torch.sin(parameter.detach() + step) * math.exp(-2 * step)
            reference_parameter.grad = parameter.grad.clone()
        recipe.set_learning_rates(optimizers, step / step_count)
        optimizers[0].step()
        torch.nn.utils.clip_grad_norm_(reference.parameters(), 5)
        reference_sgd.step()
        scheduler.step()
    torch.testing.assert_close(network.state_dict(), reference.state_dict())


def test_recorded_demonstration_matches_its_preset_and_grows_to_twenty_cells():
    events = EventLog(DEMONSTRATION_PATH).read()
    (supernet,) = (event for event in events if isinstance(event, SupernetEvent))
    assert SupernetSearchConfig(**supernet.protocol) == create_config(preset="demonstration")
    epochs = [event for event in events if isinstance(event, SupernetEpochEvent)]
    assert events[0].train_images == 2500
    assert max(event.params for event in epochs) == epochs[0].params
    assert [len(epochs[index].cells) for index in (0, 55, 56)] == [8, 19, 20]
    assert RunState.from_events(events).get_candidate().final
