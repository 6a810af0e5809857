"""The data, metric and options of captioning."""

import math
import statistics
from typing import TYPE_CHECKING, ClassVar

import numpy as np
from pydantic import Field

from edgenas.core.errors import EdgenasError
from edgenas.core.evaluation import MetricSpec
from edgenas.core.records import JsonObject, Precision
from edgenas.data.listing import Listing
from edgenas.data.targets import Targets
from edgenas.runner.predictors.beam_search import MAX_BEAM_WIDTH
from edgenas.tasks.spec import ExportResults, FixedSchedule, TaskSpec

if TYPE_CHECKING:
    from edgenas.tasks.captioning.evaluator import CaptioningEvaluator

DEFAULT_BEAM = 3
MAX_CAPTION_WORDS = 100
"""A longer training caption is truncated."""

_MIN_IMAGES = 10
_LENGTH_PERCENTILE = 99
_MAX_CAPTIONS_PER_IMAGE = 5
# By the minimum caption count. On few captions, the paper's 512 is no better and much slower.
_DECODER_SIZES = {0: 128, 20_000: 256, 100_000: 512}
_DEFAULT_EPOCHS, _MIN_DEFAULT_STEPS = 10, 300
_MIN_BATCH_SIZE, _MAX_BATCH_SIZE, _TARGET_STEPS_PER_EPOCH = 16, 64, 500


class CaptioningSpec(TaskSpec):
    """Generate a sentence for each image. An image's annotation is its tokenized captions.

    The request's options are `captions` (the file's path), `fine_tune` and `decoder_size`.
    The methods import the parsers and sacreBLEU on first use, because a report needs neither.
    """

    name: str = "captioning"
    words: list[str]
    """The vocabulary, by token ID."""
    max_words: int = Field(validation_alias="most_words", serialization_alias="most_words")
    """The maximum number of tokens in a caption, including the end token."""
    mean_words: float | None = None
    """The mean number of words in a training caption. Run format 1 did not store it."""
    captions_per_image: int
    """The number of an image's captions that share one encoder pass in a training step."""
    decoder_size: int
    """The width of the embedding, the attention and the LSTM."""
    fine_tune: bool
    """Whether the encoder is trained too."""
    beam: int = Field(default=DEFAULT_BEAM, ge=1, le=MAX_BEAM_WIDTH, exclude=True)
    """The beam width of an export."""

    primary_metric: ClassVar[MetricSpec] = MetricSpec("bleu4", "BLEU-4", 100.0, ".1f")
    annotations_key: ClassVar[str | None] = "captions"
    train_command: ClassVar[str] = "caption train"
    image_directory_option: ClassVar[str] = "--images"
    supports_batching: ClassVar[bool] = False
    precisions: ClassVar[tuple[Precision, ...]] = ("fp32", "fp16")
    export_options: ClassVar[tuple[str, ...]] = ("beam",)
    reported_manifest_keys: ClassVar[tuple[str, ...]] = ("grid",)

    @classmethod
    def list_images(cls, source: str, options: JsonObject) -> Listing:
        from edgenas.tasks.captioning.source import list_captions

        captions_path = options["captions"]
        listing = list_captions(captions_path, source)
        if (image_count := len(listing.annotations)) < _MIN_IMAGES:
            raise EdgenasError(
                f"{captions_path} has {image_count} image(s), below the minimum of {_MIN_IMAGES} "
                "for the training, validation and test splits. Add images: a useful captioner "
                "needs hundreds."
            )
        if "train" not in listing.splits:
            raise EdgenasError(
                f"{captions_path} has no images in the split train. Assign some images to it, or "
                "remove the splits."
            )
        return listing

    @classmethod
    def from_targets(
        cls, classes: list[str], train_targets: Targets, options: JsonObject
    ) -> "CaptioningSpec":
        from edgenas.tasks.captioning.vocabulary import build_vocabulary

        captions_by_image = train_targets.annotations
        captions = [caption for group in captions_by_image for caption in group]
        word_counts = [caption.count(" ") + 1 for caption in captions]
        max_words = min(
            math.ceil(np.percentile(word_counts, _LENGTH_PERCENTILE)), MAX_CAPTION_WORDS
        )
        median_caption_count = statistics.median_high(map(len, captions_by_image))
        default_size = max(
            size for min_count, size in _DECODER_SIZES.items() if len(captions) >= min_count
        )
        return cls(
            words=build_vocabulary(captions),
            max_words=max_words + 1,
            mean_words=float(np.minimum(word_counts, max_words).mean()),
            captions_per_image=min(median_caption_count, _MAX_CAPTIONS_PER_IMAGE),
            decoder_size=options.get("decoder_size") or default_size,
            fine_tune=bool(options.get("fine_tune")),
        )

    def estimate_decoder_calls(self) -> float:
        """Return the expected decoder steps for one image: one for each word, and one to end."""
        if self.mean_words is None:
            # `max_words` is a 99th percentile, which is typically about twice the mean.
            return (self.max_words + 1) / 2
        return self.mean_words + 1

    def get_fixed_schedule(
        self, train_count: int, batch_size: int | None, max_batch_size: int
    ) -> FixedSchedule:
        if batch_size is None:
            target_size = train_count / _TARGET_STEPS_PER_EPOCH
            exponent = int(math.log2(min(max(target_size, _MIN_BATCH_SIZE), _MAX_BATCH_SIZE)))
            batch_size = min(1 << exponent, max_batch_size)
        batch_size = min(batch_size, train_count)
        epochs = max(_DEFAULT_EPOCHS, math.ceil(_MIN_DEFAULT_STEPS * batch_size / train_count))
        return FixedSchedule(epochs, batch_size)

    def create_evaluator(self, classes: list[str], targets: Targets) -> "CaptioningEvaluator":
        from edgenas.tasks.captioning.evaluator import CaptioningEvaluator

        return CaptioningEvaluator(targets)

    def summarize_export(self, results: ExportResults) -> JsonObject:
        test = results.evaluate("test", "pytorch", results.precision)
        exported: CaptioningEvaluator = test[results.precision]
        return {
            "words": len(self.words),
            "beam": self.beam,
            "steps": results.count_calls()["decoder"],
            "test_bleu": exported.compute_bleu(),
            "pytorch_check": {
                "test_bleu": test["pytorch"].compute_bleu(),
                "same_captions": exported.count_identical_captions(test["pytorch"]),
            },
        }
