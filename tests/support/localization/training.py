"""A localizer's loss, batches and validation."""

from dataclasses import replace

import numpy as np
import torch

from edgenas.data.augmentation import Augmentation, augment_images
from edgenas.data.loader import to_network_input
from edgenas.training.network_module import NetworkModule
from edgenas.training.step.footprint import Workload
from edgenas.training.validation import ValidationResult, iterate_batches, use_eval_mode
from tests.support.localization.predictor import create_locations, decode_boxes
from tests.support.localization.spec import STRIDES, LocalizationEvaluator, LocalizationSpec


class LocalizationModule(NetworkModule):
    reflects_borders = False

    def __init__(self, network, setup):
        super().__init__(network, setup)
        self.recipe.augmentations = [
            replace(level, mirror=True) for level in self.recipe.augmentations
        ]
        params = Augmentation().sample(2, network.input_size, np.random.default_rng(0), False)
        sample = (
            torch.zeros((2, *network.input_size, 3), dtype=torch.uint8),
            torch.from_numpy(params.indices),
            torch.zeros(2, 4),
        )
        self.workload = Workload(network, network.features.blocks, self._compute_loss, sample)

    def load_batch(self, indices, augmentation_params, rng, loader):
        boxes = _get_input_boxes(self.train_examples, indices)
        boxes = augmentation_params.transform_boxes(boxes[:, None])[:, 0]
        pixels = loader.load_pixels(self.train_examples, indices)
        return pixels, loader.send(augmentation_params.indices), loader.send(boxes)

    def validate(self, examples, loader, batch_size, transform=None):
        evaluator, losses = LocalizationEvaluator(examples.targets), []
        with use_eval_mode(self.network):
            for indices, pixels in iterate_batches(examples, loader, batch_size):
                outputs = self.network(to_network_input(pixels))
                true_boxes = loader.send(_get_input_boxes(examples, indices))
                losses.append(_compute_losses(*outputs, true_boxes))
                boxes = decode_boxes(*(output.cpu().numpy() for output in outputs))
                transforms = examples.get_transforms(indices)
                evaluator.update(indices, create_locations(boxes, STRIDES[0], transforms))
        loss, metric = float(torch.cat(losses).mean()), LocalizationSpec.primary_metric
        return ValidationResult(evaluator, metric, 1 - evaluator.compute_error(), loss, loss)

    def _compute_loss(self, pixels, augmentation_indices, boxes):
        outputs = self.network(to_network_input(augment_images(pixels, augmentation_indices)))
        return _compute_losses(*outputs, boxes).mean()


def _get_input_boxes(examples, indices):
    pairs = zip(indices, examples.get_transforms(indices), strict=True)
    annotations = examples.targets.annotations
    return np.stack([t.map_boxes_to_input(np.float32(annotations[index])) for index, t in pairs])


def _compute_losses(heatmap, offsets, boxes):
    """Return each image's cross-entropy with a Gaussian at the box's center, plus the L1 error."""
    axes = (torch.arange(side, device=boxes.device) + 0.5 for side in heatmap.shape[2:])
    rows, columns = (axis.flatten() for axis in torch.meshgrid(*axes, indexing="ij"))
    true_offsets = boxes[:, :, None] / STRIDES[0] - torch.stack([columns, rows, columns, rows])
    center_offsets = (true_offsets[:, :2] + true_offsets[:, 2:]) / 2
    weights = (-2 * center_offsets.square().sum(dim=1)).softmax(dim=1)
    log_probabilities = heatmap.flatten(1).float().log_softmax(dim=1)
    errors = (offsets.flatten(2) - true_offsets).abs().sum(dim=1)
    return (weights * (errors - log_probabilities)).sum(dim=1)
