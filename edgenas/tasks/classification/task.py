"""A classifier's head, training module and export graph."""

from collections.abc import Sequence

from torch import nn

from edgenas.core.records import JsonObject, Precision
from edgenas.tasks.classification.deepstream import create_nvinfer_files
from edgenas.tasks.classification.spec import ClassificationSpec
from edgenas.tasks.classification.training import ClassificationModule
from edgenas.tasks.network_task import NetworkTask
from edgenas.tasks.task import BundleAssets, GraphSpec
from edgenas.training.model import Network
from edgenas.training.module import TrainingSetup


class ClassificationTask(NetworkTask[ClassificationSpec]):
    """Global average pooling and a linear layer, trained with cross-entropy."""

    output_names = ("logits",)

    def build_head(self, channels: Sequence[int], config: JsonObject | None) -> nn.Module:
        return nn.Sequential(
            nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels[0], self.spec.class_count)
        )

    def create_training_module(self, model: Network, setup: TrainingSetup) -> ClassificationModule:
        if model.features.backbone and setup.weight_source in (None, "backbone"):
            # `prepare_model` fits an all-zero head to the pretrained features, on the device.
            for parameter in model.head.parameters():
                nn.init.zeros_(parameter)
        return ClassificationModule(model, setup)

    def list_export_graphs(self, model: Network) -> list[GraphSpec]:
        (graph,) = super().list_export_graphs(model)
        return [graph._replace(append_softmax=self.spec.softmax)]

    def create_bundle_assets(
        self, model: Network, classes: list[str], precision: Precision, max_batch: int
    ) -> BundleAssets:
        files = {"labels.txt": "".join(f"{name}\n" for name in classes).encode()}
        if self.spec.softmax:
            files |= create_nvinfer_files(classes, precision, max_batch)
        return BundleAssets({"output": "probabilities" if self.spec.softmax else "logits"}, files)
