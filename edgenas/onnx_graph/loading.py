"""Loads an ONNX file from any producer."""

from pathlib import Path

import onnx
import onnx.inliner
from google.protobuf.message import DecodeError

from edgenas.core.errors import EdgenasError
from edgenas.core.records import ImageSize
from edgenas.device.guard import MemoryGuard

_LOADING_COPY_COUNT = 6  # shape inference copies the model to C++ and back


def load_with_fixed_shapes(
    path: Path, image_size: ImageSize | None, guard: MemoryGuard
) -> onnx.ModelProto:
    """Load a model, and set a dynamic batch size to 1 and a dynamic image size to `image_size`."""
    try:
        file_bytes = path.stat().st_size
        if file_bytes > onnx.checker.MAXIMUM_PROTOBUF:
            raise EdgenasError(
                f"{path} has {file_bytes:,} bytes, which is over 2 GiB, the limit for an ONNX file."
            )
        guard.require_memory(_LOADING_COPY_COUNT * file_bytes, "Loading the model")
        model = onnx.load(path, format="protobuf")
    except (OSError, DecodeError, ValueError, onnx.checker.ValidationError) as error:
        raise EdgenasError(f"Cannot read {path} as an ONNX model: {error}") from error
    if not model.graph.node:
        raise EdgenasError(f"{path} is not an ONNX model: it has no operators.")
    # A multi-input graph from edgenas has fixed shapes, and its axis 0 need not be a batch.
    if model.producer_name != "edgenas" or len(model.graph.input) == 1:
        initializer_names = {tensor.name for tensor in model.graph.initializer}
        for value in model.graph.input:
            if value.name not in initializer_names:
                _fix_input_shape(value, image_size)
    # Shapes that were inferred before the inputs were fixed would stay symbolic.
    del model.graph.value_info[:]
    model = onnx.inliner.inline_local_functions(model) if model.functions else model
    return onnx.shape_inference.infer_shapes(model, data_prop=True)


def _fix_input_shape(value: onnx.ValueInfoProto, image_size: ImageSize | None) -> None:
    dims = value.type.tensor_type.shape.dim
    required_sizes = {0: 1}
    if image_size and len(dims) == 4:
        required_sizes.update(enumerate(image_size, start=2))
    for axis, dim in enumerate(dims):
        if dim.dim_value <= 0:
            if axis not in required_sizes:
                raise EdgenasError(
                    f"Axis {axis} of the input {value.name!r} has no fixed size. "
                    "For NCHW images, pass --image-size."
                )
            dim.dim_value = required_sizes[axis]
        elif dim.dim_value != required_sizes.get(axis, dim.dim_value):
            advice = "Export it with batch size 1." if axis == 0 else "Omit --image-size."
            raise EdgenasError(
                f"Axis {axis} of the input {value.name!r} is fixed at {dim.dim_value}, "
                f"so the model cannot be measured at {required_sizes[axis]}. {advice}"
            )
