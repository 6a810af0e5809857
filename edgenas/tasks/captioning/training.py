"""A captioner's batches, optimizers and validation. An example is an image and its captions."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from edgenas.core.records import Amp, JsonObject
from edgenas.data.augmentation import Augmentation, AugmentationParams, augment_images
from edgenas.data.loader import BatchLoader, to_network_input
from edgenas.data.pixels import Examples
from edgenas.runner.predictors.beam_search import beam_search
from edgenas.tasks.captioning.evaluator import CaptioningEvaluator
from edgenas.tasks.captioning.inference import create_decoding
from edgenas.tasks.captioning.loss import compute_caption_losses
from edgenas.tasks.captioning.model import CaptionNetwork
from edgenas.tasks.captioning.spec import CaptioningSpec
from edgenas.tasks.captioning.vocabulary import PADDING, encode_captions
from edgenas.training.batch_norm import recalibrate_batch_norm
from edgenas.training.module import TrainingModule, TrainingSetup
from edgenas.training.optimizers.sgd import clip_gradients
from edgenas.training.recipes import (
    Recipe,
    create_adamw,
    create_fine_tuning_optimizers,
    create_parameter_group,
)
from edgenas.training.step.footprint import Workload
from edgenas.training.validation import (
    ValidationResult,
    ValidationTransform,
    iterate_batches,
    use_eval_mode,
)

# A schedule that is longer, or a decoder that is wider, than the reference gets a lower rate.
_PEAK_LR, _REFERENCE_STEPS, _REFERENCE_DECODER_SIZE = 6e-3, 1500, 128
_WEIGHT_DECAY = 0.1
_STATISTICS_IMAGES = 256
# Relative to the mean. It stops a channel that is almost constant from being amplified.
_VARIANCE_FLOOR = 0.1


class _CaptionSampler:
    """Encoded captions, which are sampled by image."""

    def __init__(self, captions_by_image: Sequence[list[str]], spec: CaptioningSpec) -> None:
        captions = [caption for group in captions_by_image for caption in group]
        self.tokens = encode_captions(captions, spec.words, spec.max_words)
        self._counts = np.array([len(group) for group in captions_by_image])
        self._first_rows = np.cumsum(self._counts) - self._counts
        self._offsets = np.arange(spec.captions_per_image)

    def sample(self, indices: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Return token IDs by image, caption and step.

        An image's captions are consecutive from a random start, and repeat if it has too few.
        """
        counts = self._counts[indices, None]
        offsets = (rng.integers(counts) + self._offsets) % counts
        return self.tokens[self._first_rows[indices, None] + offsets]


class CaptioningModule(TrainingModule):
    """Trains the head and the decoder, and with `fine_tune` the encoder too.

    Without `fine_tune`, the examples' pixels are the encoder's cached feature maps. Mirroring and
    zooming are never enabled: a caption may say "left", or name an object that a crop removes,
    and BLEU would not reveal the mismatch.
    """

    restores_best_weights = True  # captioners overfit

    def __init__(self, network: CaptionNetwork, spec: CaptioningSpec, setup: TrainingSetup) -> None:
        self._network, self._spec = network, spec
        self._weight_source, self._label_smoothing = setup.weight_source, setup.label_smoothing
        self.train_examples, self.val_examples = setup.train_examples, setup.val_examples
        self.recipe = Recipe()
        self.recipe.augmentations = [Augmentation(shift=1 / 16)]
        self._sampler = _CaptionSampler(self.train_examples.targets.annotations, spec)
        self._head_and_decoder = nn.ModuleList([network.head, network.decoder])
        self.workload = self._create_workload()

    def create_optimizers(self, amp: Amp, step_count: float) -> list[Optimizer]:
        peak_lr = _PEAK_LR * min(1.0, (step_count / _REFERENCE_STEPS) ** -0.3)
        peak_lr *= min(1.0, _REFERENCE_DECODER_SIZE / self._spec.decoder_size)
        group = create_parameter_group(list(self._head_and_decoder.parameters()), peak_lr)
        adamw = create_adamw([group], _WEIGHT_DECAY)
        adamw.register_step_pre_hook(clip_gradients)
        if not self._spec.fine_tune:
            return [adamw]
        encoder = self._network.encoder
        is_pretrained = self._weight_source is not None or bool(encoder.features.backbone)
        if is_pretrained:
            return [adamw, *create_fine_tuning_optimizers(encoder.features, amp, step_count)]
        return [adamw, *self.recipe.create_optimizers(encoder, amp, step_count)]

    def prepare_model(self, loader: BatchLoader, batch_size: int) -> None:
        if self._weight_source != "model":  # a trained head and decoder depend on their values
            self._fit_feature_statistics(loader, batch_size)
            self._fit_word_bias()

    def load_batch(
        self,
        indices: np.ndarray,
        augmentation_params: AugmentationParams,
        rng: np.random.Generator,
        loader: BatchLoader,
    ) -> tuple[Tensor, ...]:
        captions = self._sampler.sample(indices, rng)
        # The whole batch's mean, so that each token has the same weight under any micro-batch.
        tokens_per_image = (captions != PADDING).sum() / len(indices)
        arrays = (
            augmentation_params.indices,
            captions,
            np.full(len(indices), tokens_per_image, np.float32),
        )
        return loader.load_pixels(self.train_examples, indices), *map(loader.send, arrays)

    def recalibrate_batch_norm(self, loader: BatchLoader, batch_size: int) -> None:
        if self._spec.fine_tune:
            recalibrate_batch_norm(self._network.encoder, self.train_examples, loader, batch_size)

    def validate(
        self,
        examples: Examples,
        loader: BatchLoader,
        batch_size: int,
        transform: ValidationTransform | None = None,
    ) -> ValidationResult:
        """Return the teacher-forced loss per token, and the BLEU of greedy decoding."""
        network, spec = self._network, self._spec
        sampler = _CaptionSampler(examples.targets.annotations, spec)
        reference_tokens = sampler.sample(np.arange(len(examples)), np.random.default_rng(0))
        evaluator, loss_sum = CaptioningEvaluator(examples.targets), 0.0
        with use_eval_mode(self.workload.model):
            for indices, pixels in iterate_batches(examples, loader, batch_size, transform):
                outputs = network.head(_get_feature_maps(network, spec.fine_tune, pixels))
                tokens = loader.send(reference_tokens[indices])
                losses = compute_caption_losses(
                    network.decoder, outputs, tokens, self._label_smoothing
                )
                loss_sum += losses.cross_entropy.item()
                decoding = create_decoding(network.decoder, outputs, 1)
                captions = [
                    " ".join(spec.words[token_id] for token_id in token_ids)
                    for token_ids, _, _ in beam_search(decoding, 1, spec.max_words)
                ]
                evaluator.add_captions(indices, captions)
        loss = loss_sum / int((reference_tokens != PADDING).sum())
        return ValidationResult(
            evaluator=evaluator,
            metric=spec.primary_metric,
            metric_value=evaluator.compute_bleu()[-1],
            loss=loss,
            train_weighted_loss=loss,
        )

    def get_details(self) -> JsonObject:
        return {"grid": list(self._network.encoder.grid)}

    def _create_workload(self) -> Workload:
        network, spec, examples = self._network, self._spec, self.train_examples
        pixels = torch.from_numpy(examples.pixels[examples.rows[:1]].repeat(2, axis=0))
        sample = (
            pixels,
            torch.zeros((2, 1, sum(pixels.shape[1:3])), dtype=torch.int64),
            torch.zeros((2, spec.captions_per_image, spec.max_words), dtype=torch.int16),
            torch.ones(2),
        )
        # A bound method would make a reference cycle, and delay freeing the weights.
        compute_loss = partial(
            _compute_training_loss, network, spec.fine_tune, self._label_smoothing
        )
        if spec.fine_tune:
            return Workload(network, network.encoder.features.blocks, compute_loss, sample)
        return Workload(self._head_and_decoder, [], compute_loss, sample)

    @torch.no_grad()
    def _fit_feature_statistics(self, loader: BatchLoader, batch_size: int) -> None:
        """Set the head's normalization to the channel statistics of a sample of feature maps."""
        examples, batch_moments = self.train_examples, []
        indices = np.random.default_rng(0).permutation(len(examples))[:_STATISTICS_IMAGES]
        for batch_indices in np.array_split(indices, max(len(indices) // max(batch_size, 2), 1)):
            pixels = loader.load_pixels(examples, batch_indices)
            maps = _get_feature_maps(self._network, self._spec.fine_tune, pixels)
            batch_moments.append(torch.stack(torch.var_mean(maps, dim=(0, 2, 3), correction=0)))
        variances, means = torch.stack(batch_moments, dim=1)
        variance = variances.mean(dim=0) + means.var(dim=0, correction=0)
        normalization = self._network.head.standardise
        normalization.mean.copy_(means.mean(dim=0))
        normalization.variance.copy_(variance + _VARIANCE_FLOOR * variance.mean())

    @torch.no_grad()
    def _fit_word_bias(self) -> None:
        """Set the output layer's bias to the log-frequency of each word."""
        tokens = self._sampler.tokens
        counts = np.bincount(tokens[tokens != PADDING], minlength=len(self._spec.words)) + 1
        bias = self._network.decoder.predict.get_parameter("1.bias")
        bias.copy_(torch.from_numpy(np.log(counts / counts.mean())))


def _get_feature_maps(network: CaptionNetwork, fine_tune: bool, pixels: Tensor) -> Tensor:
    """Return NCHW feature maps for NHWC `pixels`, which are cached maps unless `fine_tune`."""
    if fine_tune:
        return network.encoder(to_network_input(pixels))
    return pixels.permute(0, 3, 1, 2).float()


def _compute_training_loss(
    network: CaptionNetwork,
    fine_tune: bool,
    label_smoothing: float,
    pixels: Tensor,
    augmentation_indices: Tensor,
    captions: Tensor,
    tokens_per_image: Tensor,
) -> Tensor:
    if fine_tune:
        pixels = augment_images(pixels, augmentation_indices)
    outputs = network.head(_get_feature_maps(network, fine_tune, pixels))
    loss, penalty = compute_caption_losses(network.decoder, outputs, captions, label_smoothing)
    # The penalty adds only its gradient, so that the value compares with validation's.
    return loss / tokens_per_image.sum() + (penalty - penalty.detach())
