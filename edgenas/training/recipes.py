"""Recipes: a training's initial weights, optimizers, learning rates and augmentation."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from edgenas.core.records import Amp, PaperRecipe
from edgenas.data.augmentation import Augmentation
from edgenas.data.loader import to_network_input
from edgenas.data.pixels import Examples
from edgenas.spaces.base import FeatureExtractor
from edgenas.spaces.pretrained.inheritance import inherit_backbone_weights
from edgenas.training.convolutions import list_hidden_convolutions
from edgenas.training.model import ImageModel, Network
from edgenas.training.optimizers.muon import Muon
from edgenas.training.optimizers.sgd import create_clipped_sgd

PAPER_SHIFT = 1 / 8
"""The DARTS papers' maximum translation, as a fraction of each side."""
PRETRAINED_INITIALIZATION_BYTES = 200 * 2**20
"""The host memory that `FineTuningRecipe.initialize` needs."""

_WARMUP_FRACTION = 0.03
_NORMALIZATION_PIXELS = 1_000_000
_REFITTING_PIXELS, _REFITTING_BATCHES = 1_200_000, 8
_MAX_FROZEN_STRIDE = 8
_REFERENCE_CONV_COUNT = 24
_MIN_STEPS, _MIN_STEPS_PER_EPOCH = 100, 16
_MIN_BATCH_SIZE = 32


class Recipe:
    """The default recipe, for short trainings from random weights."""

    augmentations: Sequence[Augmentation] = (
        Augmentation(shift=1 / 32),
        Augmentation(shift=1 / 16),
        Augmentation(shift=1 / 8, erase=1 / 4),
        Augmentation(shift=1 / 8, erase=1 / 2),
    )
    """In order of strength. A training advances to the next one when it overfits."""
    zoom = 0.0
    """Like mirroring, it is used only if validation shows that it preserves the targets."""
    class_weight_exponent = 0.5
    """An image's loss is weighted by its class's inverse frequency to this power."""

    @torch.no_grad()
    def initialize(self, model: ImageModel, examples: Examples) -> None:
        """Set the input normalization and the initial weights."""
        fit_normalization(model, examples)
        _stem, *convs = list_hidden_convolutions(model)
        for conv in convs:
            if conv.groups == 1 and conv.in_channels <= conv.out_channels:
                # Starting as the identity lets a deep network learn as quickly as a shallow one.
                nn.init.dirac_(conv.weight[: conv.in_channels])

    def create_optimizers(self, model: nn.Module, amp: Amp, step_count: float) -> list[Optimizer]:
        """Return Muon for the hidden convolutions, and AdamW for all other parameters."""
        muon_weights = dict.fromkeys(conv.weight for conv in list_hidden_convolutions(model))
        # Frozen parameters are included, because stored checkpoints index the state by position.
        adamw_parameters = [
            parameter for parameter in model.parameters() if parameter not in muon_weights
        ]
        # Longer schedules need lower rates. So do deep networks: every layer moves the output.
        length_scale = min(1.0, (step_count / 300) ** -0.3)
        depth_scale = min(1.0, (_REFERENCE_CONV_COUNT / len(muon_weights)) ** 0.5)
        muon_group = create_parameter_group(list(muon_weights), 0.16 * depth_scale * length_scale)
        return [
            Muon([muon_group], momentum=0.6, amp=amp),
            create_adamw([create_parameter_group(adamw_parameters, 0.03 * length_scale)]),
        ]

    def set_learning_rates(self, optimizers: list[Optimizer], progress: float) -> None:
        """Set each group's rate for `progress`, the completed fraction of the steps or the time."""
        factor = self._compute_lr_factor(progress)
        for optimizer in optimizers:
            for group in optimizer.param_groups:
                group["lr"].fill_(group["peak_lr"] * factor)

    def strengthen_augmentation(self, augmentation: Augmentation) -> Augmentation:
        """Return `augmentation` with the shift and erasing of the next level, if there is one."""
        levels = [
            replace(augmentation, shift=level.shift, erase=level.erase)
            for level in self.augmentations
        ]
        return levels[min(levels.index(augmentation) + 1, len(levels) - 1)]

    def _compute_lr_factor(self, progress: float) -> float:
        """Return the fraction of the peak rate: a short warmup, then linear decay to zero."""
        return min(0.1 + progress / _WARMUP_FRACTION, 1 - progress)


class FineTuningRecipe(Recipe):
    """For a pretrained backbone: small updates, in proportion to each layer's weight norm."""

    augmentations = (Augmentation(shift=1 / 16), Augmentation(shift=1 / 8))
    zoom = 0.3

    @torch.no_grad()
    def initialize(self, model: ImageModel, examples: Examples) -> None:
        """Copy the pretrained weights, and refit them on `examples` where layers were pruned."""
        # timm takes seconds to import, and only this method needs it.
        from edgenas.spaces.pretrained.backbones import load_backbone

        assert model.features.backbone is not None
        backbone, normalize = load_backbone(model.features.backbone), model.normalise
        normalize.mean.copy_(torch.tensor(backbone.mean))
        normalize.variance.copy_(torch.tensor(backbone.std) ** 2 - normalize.eps)
        image_count = _REFITTING_PIXELS // math.prod(model.input_size)
        pixels = torch.from_numpy(examples.sample_pixels(image_count))
        batches = pixels.tensor_split(min(_REFITTING_BATCHES, len(pixels)))
        inputs = [normalize(to_network_input(batch)) for batch in batches]
        inherit_backbone_weights(model.features, backbone.features, inputs)

    def create_optimizers(self, model: nn.Module, amp: Amp, step_count: float) -> list[Optimizer]:
        assert isinstance(model, Network)
        head_parameters = list(model.head.parameters())
        return create_fine_tuning_optimizers(model.features, amp, step_count, head_parameters)


class DartsRecipe(Recipe):
    """The final training of the DARTS papers."""

    class_weight_exponent = 0.0

    def __init__(self, paper: PaperRecipe) -> None:
        self._paper = paper
        self.augmentations = [Augmentation(shift=PAPER_SHIFT, mirror=True, erase=paper.cutout)]

    def initialize(self, model: ImageModel, examples: Examples) -> None:
        fit_normalization(model, examples)

    def create_optimizers(self, model: nn.Module, amp: Amp, step_count: float) -> list[Optimizer]:
        sgd = create_clipped_sgd(list(model.parameters()), self._paper.weight_decay)
        sgd.param_groups[0]["peak_lr"] = self._paper.learning_rate
        return [sgd]

    def _compute_lr_factor(self, progress: float) -> float:
        is_linear = self._paper.decay == "linear"
        return 1 - progress if is_linear else math.cos(math.pi * progress / 2) ** 2


def select_recipe(model: ImageModel, paper: PaperRecipe | None = None) -> Recipe:
    """Return the recipe for `model`. A pretrained backbone takes precedence over `paper`."""
    if model.features.backbone:
        return FineTuningRecipe()
    return DartsRecipe(paper) if paper else Recipe()


def select_batch_size(max_batch_size: int, total_images: float, train_count: int) -> int:
    """Return `max_batch_size`, reduced if `total_images` over all epochs give too few steps."""
    target_size = min(total_images / _MIN_STEPS, train_count / _MIN_STEPS_PER_EPOCH)
    power_of_two = 1 << int(math.log2(max(target_size, _MIN_BATCH_SIZE)))
    return min(max_batch_size, train_count, power_of_two)


@torch.no_grad()
def fit_normalization(model: ImageModel, examples: Examples) -> None:
    """Set the input normalization to the channel means and variances of a sample of `examples`."""
    pixels = examples.sample_pixels(_NORMALIZATION_PIXELS // math.prod(model.input_size))
    channels = torch.from_numpy(pixels).reshape(-1, 3).T.contiguous() / 255
    model.normalise.mean.copy_(channels.mean(dim=1))
    model.normalise.variance.copy_(channels.var(dim=1))


def create_fine_tuning_optimizers(
    features: FeatureExtractor, amp: Amp, step_count: float, head_parameters: Sequence[Tensor] = ()
) -> list[Optimizer]:
    """Freeze the first stages of `features`, and return Muon and AdamW for the rest."""
    # The first stages cost the most to train, and on small data training them harms the rest.
    early_stage_count = sum(stride <= _MAX_FROZEN_STRIDE for stride in features.strides)
    for stage in list(features)[: min(early_stage_count, len(features) // 2)]:
        stage.requires_grad_(False)
    length_scale = min(1.0, (step_count / 1000) ** -0.5)
    muon_weights = dict.fromkeys(
        conv.weight for conv in list_hidden_convolutions(features) if conv.weight.shape[1] > 1
    )
    adamw_parameters = [
        parameter
        for parameter in features.parameters()
        if parameter.requires_grad and parameter not in muon_weights
    ]
    muon_group = create_parameter_group(list(muon_weights), 0.006 * length_scale)
    adamw_groups = [
        create_parameter_group(parameters, peak_lr * length_scale)
        for parameters, peak_lr in ((adamw_parameters, 2e-4), (head_parameters, 1e-3))
        if parameters
    ]
    return [
        Muon([muon_group], momentum=0.8, amp=amp, preserve_scale=True),
        create_adamw(adamw_groups),
    ]


def create_parameter_group(parameters: Sequence[Tensor], peak_lr: float) -> dict[str, Any]:
    """Return an optimizer's parameter group that `Recipe.set_learning_rates` can schedule."""
    lr = torch.tensor(peak_lr, device=parameters[0].device)  # so that a CUDA graph sees changes
    return {"params": parameters, "lr": lr, "peak_lr": peak_lr}


def create_adamw(groups: list[dict[str, Any]], weight_decay: float = 0.0) -> torch.optim.AdamW:
    return torch.optim.AdamW(groups, betas=(0.9, 0.99), weight_decay=weight_decay, fused=True)
