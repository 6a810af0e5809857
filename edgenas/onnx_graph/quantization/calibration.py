"""Calibrates the range of each INT8 activation on training images."""

import math
from collections.abc import Collection, Iterator, Sequence

import numpy as np
import onnx
from onnx import numpy_helper

from edgenas.onnx_graph.quantization.equalization import equalize_channels, find_equalizable_tensors
from edgenas.onnx_graph.quantization.qdq import (
    INT8_MAX,
    compute_filter_ranges,
    compute_int8_scale,
    find_quantized_inputs,
    insert_qdq,
)
from edgenas.runner.images import to_model_input
from edgenas.runner.onnxruntime_backend import open_session

CALIBRATION_IMAGE_COUNT = 512
_MAX_BIAS_CORRECTION_IMAGES = 128
_BIN_COUNT = 2048
_CLIP_FRACTIONS = np.geomspace(1 / 16, 1, 65)


class MagnitudeHistogram:
    """A single-pass histogram of non-zero magnitudes, which doubles its span to fit new values."""

    def __init__(self) -> None:
        self._counts = np.zeros(_BIN_COUNT)
        self._span = 0.0
        self._max_magnitude = 0.0

    def add_values(self, values: np.ndarray) -> None:
        magnitudes = np.abs(values[values != 0])
        self._max_magnitude = max(self._max_magnitude, float(magnitudes.max(initial=0)))
        self._span = self._span or self._max_magnitude
        while self._span < self._max_magnitude:
            self._counts = np.pad(self._counts.reshape(-1, 2).sum(axis=1), (0, _BIN_COUNT // 2))
            self._span *= 2
        if self._span:
            bins = np.minimum(magnitudes * (_BIN_COUNT / self._span), _BIN_COUNT - 1)
            self._counts += np.bincount(bins.astype(np.intp), minlength=_BIN_COUNT)

    def select_range(self) -> float:
        """Return the range that minimizes the squared error of rounding and clipping."""
        centers = (np.arange(_BIN_COUNT) + 0.5) * self._span / _BIN_COUNT
        clips = self._max_magnitude * _CLIP_FRACTIONS[:, None]
        errors = np.where(centers > clips, (centers - clips) ** 2, (clips / INT8_MAX) ** 2 / 12)
        return float(clips[(errors @ self._counts).argmin(), 0])


def quantize_int8(
    model: onnx.ModelProto, images: Sequence[np.ndarray], threads: int
) -> onnx.ModelProto:
    """Return the FP32 `model` in INT8, calibrated on uint8 HWC `images` of its input size."""
    channel_maxima: dict[str, np.ndarray] = {}
    equalizable_names = find_equalizable_tensors(model.graph)
    for name, values in compute_activations(model, equalizable_names, images, threads):
        image_maxima = np.abs(values).max(axis=(0, 2, 3))
        channel_maxima[name] = np.maximum(channel_maxima.get(name, 0), image_maxima)
    model = equalize_channels(model, channel_maxima)
    quantized_inputs = find_quantized_inputs(model.graph)
    names = {name for inputs in quantized_inputs.values() for name in inputs.values()}
    histograms = {name: MagnitudeHistogram() for name in sorted(names)}
    for name, values in compute_activations(model, histograms, images, threads):
        histograms[name].add_values(values)
    ranges = {name: histogram.select_range() for name, histogram in histograms.items()}
    stride = math.ceil(len(images) / _MAX_BIAS_CORRECTION_IMAGES)
    _correct_biases(model, ranges, images[::stride], threads)
    return insert_qdq(model, ranges)


def compute_activations(
    model: onnx.ModelProto, names: Collection[str], images: Sequence[np.ndarray], threads: int
) -> Iterator[tuple[str, np.ndarray]]:
    """Yield `(name, values)` for each of the tensors `names`, for each image in turn."""
    instrumented = onnx.ModelProto()
    instrumented.CopyFrom(model)
    instrumented.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    session = open_session(instrumented.SerializeToString(), threads)
    if not names:
        return
    for pixels in images:
        feed = {"input": to_model_input(pixels[None])}
        tensors = session.run(list(names), feed)
        # ONNX Runtime 1.23 returns an input as a view that does not keep its buffer alive.
        for name, values in zip(names, tensors, strict=True):
            yield name, feed.get(name, values)


def _correct_biases(
    model: onnx.ModelProto, ranges: dict[str, float], images: Sequence[np.ndarray], threads: int
) -> None:
    """Adjust the convolutions' biases in place, to cancel the mean error of quantization.

    Pooling averages out zero-mean rounding noise, but not a shift in a channel's mean.
    """
    # Axis 0 of `means` and `kernel_sums` holds the exact values, then the quantized values.
    means: dict[str, np.ndarray] = {}
    for name, values in compute_activations(model, ranges, images, threads):
        image_means = np.stack([values, _fake_quantize(values, ranges[name])]).mean(axis=(1, 3, 4))
        means[name] = means.get(name, 0) + image_means / len(images)
    initializers = {tensor.name: tensor for tensor in model.graph.initializer}
    quantized_inputs = find_quantized_inputs(model.graph)
    for node in model.graph.node:
        if node.op_type == "Conv" and node.output[0] in quantized_inputs and len(node.input) == 3:
            filters, bias = (numpy_helper.to_array(initializers[name]) for name in node.input[1:])
            quantized_filters = _fake_quantize(filters, compute_filter_ranges(filters))
            kernel_sums = np.stack([filters, quantized_filters]).sum(axis=(3, 4))
            group_means = means[node.input[0]].reshape(2, -1, filters.shape[1])
            input_means = group_means.repeat(len(bias) // group_means.shape[1], 1)
            exact_mean, quantized_mean = (kernel_sums * input_means).sum(axis=2)
            corrected = (bias + exact_mean - quantized_mean).astype(np.float32)
            initializers[node.input[2]].CopyFrom(numpy_helper.from_array(corrected, node.input[2]))


def _fake_quantize(values: np.ndarray, value_range: np.ndarray | float) -> np.ndarray:
    scale = compute_int8_scale(value_range)
    return np.clip(np.rint(values / scale), -INT8_MAX - 1, INT8_MAX) * scale
