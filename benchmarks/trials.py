"""Trains and times single networks with edgenas's components, outside a search."""

import json
import time
from contextlib import ExitStack

import torch

from edgenas.core.records import Schedule
from edgenas.data.cache import ImageCache
from edgenas.data.loader import BatchLoader
from edgenas.data.sizes import get_typical_size, list_input_sizes
from edgenas.data.sources import resolve_root
from edgenas.data.splits import split_dataset
from edgenas.device.detection import detect_machine
from edgenas.device.guard import GuardSettings
from edgenas.device.profiles import load_profile
from edgenas.measurement.backend import BenchmarkModel
from edgenas.measurement.factory import create_backend
from edgenas.measurement.meter import LatencyMeter
from edgenas.onnx_graph.conversion import convert_image_model
from edgenas.report.console import ConsoleProgress
from edgenas.spaces.edge.space import EdgeSpace
from edgenas.tasks.classification.source import list_class_images
from edgenas.tasks.classification.spec import ClassificationSpec
from edgenas.tasks.classification.task import ClassificationTask
from edgenas.tasks.classification.training import ClassificationModule
from edgenas.training.module import TrainingSetup
from edgenas.training.recipes import Recipe, select_batch_size
from edgenas.training.step.guards import create_memory_guards
from edgenas.training.step.plan import create_plan_rules
from edgenas.training.trainer import Trainer, TrainingCallbacks, TrainingResources

_MAX_BATCH_SIZE, _PILOT_EPOCHS = 256, 0.1


def serialize_onnx(network):
    return convert_image_model(network, network.input_size).SerializeToString()


def load_or_compute(path, compute):
    """Return the JSON value in `path`.json. If that file is missing, store `compute()` in it."""
    json_path = path.with_name(f"{path.name}.json")
    if not json_path.exists():
        json_path.parent.mkdir(parents=True, exist_ok=True)
        json_path.write_text(json.dumps(compute()))
    return json.loads(json_path.read_text())


def compute_error_rate(validation):
    """Return the fraction of misclassified images. Unlike the search, it has no class weights."""
    return (~validation.evaluator.is_correct).mean()


class Trial:
    """A classification dataset and its `edge` space. Latency is always measured on the CPU."""

    def __init__(self, data, seed=0, device="cpu"):
        self.dataset = split_dataset(list_class_images(resolve_root(data)), seed=seed)
        sizes, profile = list_input_sizes(get_typical_size(self.dataset)), load_profile("cpu")
        self.space = EdgeSpace(sizes, profile.latency.width_multiple["fp32"])
        self._exit_stack, machine = ExitStack(), detect_machine()
        self._host_guard, self.guard = self._exit_stack.enter_context(
            create_memory_guards(device, False, GuardSettings(profile.memory.share))
        )
        self.loader = BatchLoader(torch.device(device))
        self.images = ImageCache(self.dataset, sizes, self._host_guard)
        self.task = ClassificationTask(ClassificationSpec(class_count=len(self.dataset.classes)))
        self.rules = create_plan_rules(load_profile(device), machine)
        backend = create_backend(profile.latency, machine, ConsoleProgress(quiet=True))
        self._meter = LatencyMeter(backend)

    def create_network(self, architecture, seed):
        network = self.task.build_model(architecture, seed)
        Recipe().initialize(network, self.images.get_train_examples(network.input_size))
        return network

    def measure_latency_ms(self, architecture):
        network = self.task.build_model(architecture)
        model = BenchmarkModel(convert_image_model(network, network.input_size))
        return self._meter.measure(model, self._host_guard, careful=False).p50

    def train_network(self, network, epochs, batch_size=None, **schedule_fields):
        """Train `network` in place, and return the TrainerResult."""
        train_count = self.images.train_count
        batch_size = batch_size or select_batch_size(
            _MAX_BATCH_SIZE, epochs * train_count, train_count
        )
        schedule = Schedule(epochs=epochs, batch_size=batch_size, **schedule_fields)
        resources = TrainingResources(self.rules, self.guard, self.loader)
        return Trainer(self._create_module(network), schedule, resources, TrainingCallbacks()).run()

    def run_final_training(self, network, duration_s, seed):
        """Train for `duration_s` as a search trains its winner, including the pilot."""
        deadline_s = time.monotonic() + duration_s
        pilot = self.train_network(network, _PILOT_EPOCHS, _MAX_BATCH_SIZE)
        remaining_s = deadline_s - time.monotonic()
        epochs = remaining_s / pilot.seconds_per_image / self.images.train_count
        self.train_network(
            network, epochs, seconds=remaining_s, fill_time=True, test_transforms=True, seed=seed
        )

    def validate_network(self, network, examples):
        return self._create_module(network).validate(examples, self.loader, _MAX_BATCH_SIZE)

    def compute_test_accuracy(self, network):
        # The cache returns no test examples, so they temporarily replace the validation split.
        self.images.set_splits(self.dataset.model_copy(update={"val": self.dataset.test}))
        test_examples = self.images.get_val_examples(network.input_size)
        self.images.set_splits(self.dataset)
        return 1 - compute_error_rate(self.validate_network(network, test_examples))

    def _create_module(self, network):
        train_examples = self.images.get_train_examples(network.input_size)
        val_examples = self.images.get_val_examples(network.input_size)
        setup = TrainingSetup({}, train_examples, val_examples, self.rules.device, self.guard)
        return ClassificationModule(network, setup)
