"""Image captioning with a bundle."""

from __future__ import annotations

import abc
import math
from typing import Any, NamedTuple, Sequence

import numpy as np

from ..bundle import BundleReader, BundleSource
from ..errors import EdgenasError
from ..images import ImageSource, ImageTransform, to_model_input
from .base import Predictor
from .beam_search import END, MAX_BEAM_WIDTH, Decoding, beam_search

ENCODER_OUTPUTS = ("features", "keys", "hidden", "cell")
STEP_OUTPUTS = ("log_probabilities", "attention", "next_hidden", "next_cell")
_CHECK_STEP_COUNT = 3
_CHECK_WORD_COUNT = 200


class Caption(NamedTuple):
    """The predicted caption of one image."""

    words: list[str]
    score: float
    """The geometric mean of the words' probabilities."""
    attention: np.ndarray
    """Words x grid rows x grid columns. Each word's weights sum to 1."""

    @property
    def text(self) -> str:
        return " ".join(self.words).replace(" 's", "'s")

    def to_dict(self) -> dict[str, Any]:
        return {"caption": self.text, "score": self.score}


class BaseCaptioner(Predictor):
    """Beam search and post-processing. A subclass runs the encoder and the decoder."""

    words: list[str]
    grid: tuple[int, int]
    max_words: int
    beam: int

    @abc.abstractmethod
    def start_decoding(self, pixels: np.ndarray, beam_width: int) -> Decoding:
        """Encode up to `group_size` preprocessed images, to decode `beam_width` beams for each."""

    def caption(self, image: ImageSource, bgr: bool = False) -> Caption:
        """Caption a file, a PIL image or a uint8 HxWx3 frame of any size.

        Pass `bgr=True` for a frame from OpenCV.
        """
        pixels, transform = self.preprocess(image, bgr)
        return self.predict_batch(pixels[None], (transform,))[0]

    def predict_batch(
        self, pixels: np.ndarray, transforms: Sequence[ImageTransform], beam: int | None = None
    ) -> list[Caption]:
        """Caption preprocessed images. `beam` can narrow `self.beam`, but not widen it."""
        beam_width = min(beam or self.beam, self.beam)
        captions = []
        for group in self._split_into_groups(pixels):
            decoding = self.start_decoding(group, beam_width)
            for word_ids, log_score, attention in beam_search(decoding, beam_width, self.max_words):
                words = [self.words[word_id] for word_id in word_ids]
                attention_maps = attention.reshape(-1, *self.grid)
                captions.append(Caption(words, math.exp(log_score), attention_maps))
        return captions

    def compute_check_outputs(self, pixels: np.ndarray) -> np.ndarray:
        """Return log-probabilities and attention after a few decoder steps on fixed words."""
        rows = []
        for group in self._split_into_groups(pixels):
            step, hidden, cell = self.start_decoding(group, 1)
            for word_id in range(END, END + _CHECK_STEP_COUNT):
                word_ids = np.full(len(group), word_id, np.int32)
                log_probabilities, attention, hidden, cell = step(word_ids, hidden, cell)
            rows.append(np.hstack([log_probabilities[:, :_CHECK_WORD_COUNT], attention]))
        return np.concatenate(rows)

    def _split_into_groups(self, pixels: np.ndarray) -> list[np.ndarray]:
        starts = range(0, len(pixels), self.group_size)
        return [pixels[start : start + self.group_size] for start in starts]


class Captioner(BaseCaptioner):
    """The captioner in a bundle, in TensorRT if it has engines and otherwise in ONNX Runtime.

    `beam` ranges from 1 (greedy) to the exported beam width, which is the default.
    `latency_budget_ms` replaces the budget that the engines must meet for a whole caption.
    """

    graph_names = ("encoder", "decoder")

    def __init__(
        self,
        bundle: BundleSource,
        runtime: str | None = None,
        beam: int | None = None,
        latency_budget_ms: float | None = None,
    ) -> None:
        self._bundle = reader = BundleReader(bundle, "captioning", runtime, latency_budget_ms)
        self.runtime, manifest = reader.runtime, reader.manifest
        self.input_size, self.resize_mode = reader.input_size, reader.resize_mode
        with reader.wrap_errors():
            self.words = reader.read_lines("words.txt")
            if len(self.words) != manifest["words"]:
                raise ValueError(
                    f"words.txt has {len(self.words)} words, but the model has {manifest['words']}"
                )
            self.grid, self.max_words = tuple(manifest["grid"]), manifest["most_words"]
            self._exported_beam: int = manifest["beam"]
            self.beam = self._exported_beam if beam is None else validate_beam_width(beam)
            if self.beam > self._exported_beam:
                raise EdgenasError(
                    f"This bundle takes a beam of up to {self._exported_beam}, not {beam}. "
                    f"For a wider one, use `edgenas export --beam {beam}`."
                )
            reader.load_graphs(self.graph_names, self.compute_check_outputs)

    def start_decoding(self, pixels: np.ndarray, beam_width: int) -> Decoding:
        run_encoder, run_decoder = self._bundle.graphs["encoder"], self._bundle.graphs["decoder"]
        encoder_outputs = run_encoder({"input": to_model_input(pixels)})
        # The decoder's shapes are static, so a narrower beam repeats its rows.
        rows = np.arange(self._exported_beam) % beam_width

        def run_step(word_ids: np.ndarray, hidden: np.ndarray, cell: np.ndarray) -> list[Any]:
            state = {"word": word_ids[rows], "hidden": hidden[rows], "cell": cell[rows]}
            outputs = run_decoder({**encoder_outputs, **state})
            return [outputs[name][:beam_width] for name in STEP_OUTPUTS]

        return Decoding(run_step, encoder_outputs["hidden"], encoder_outputs["cell"])


def validate_beam_width(beam: int) -> int:
    """Return `beam`, or raise if it is not a valid beam width."""
    if not (isinstance(beam, int) and 1 <= beam <= MAX_BEAM_WIDTH):
        raise EdgenasError(
            f"--beam must be an integer from 1 (greedy) to {MAX_BEAM_WIDTH}, not {beam!r}."
        )
    return beam
