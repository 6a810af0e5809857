"""The part of a TrainingModule that is the same for every Network."""

from torch.optim import Optimizer

from edgenas.core.records import Amp
from edgenas.data.loader import BatchLoader
from edgenas.training.batch_norm import recalibrate_batch_norm
from edgenas.training.model import Network
from edgenas.training.module import TrainingModule, TrainingSetup
from edgenas.training.recipes import select_recipe


class NetworkModule(TrainingModule):
    """Trains `network` with its default recipe. Subclasses add the loss and validation."""

    def __init__(self, network: Network, setup: TrainingSetup) -> None:
        self.network = network
        self.train_examples, self.val_examples = setup.train_examples, setup.val_examples
        self.recipe = select_recipe(network, setup.paper)

    def create_optimizers(self, amp: Amp, step_count: float) -> list[Optimizer]:
        return self.recipe.create_optimizers(self.network, amp, step_count)

    def update_schedule(self, progress: float, epochs: float) -> None:
        self.network.features.update_schedule(progress, epochs)

    def recalibrate_batch_norm(self, loader: BatchLoader, batch_size: int) -> None:
        recalibrate_batch_norm(self.network, self.train_examples, loader, batch_size)
