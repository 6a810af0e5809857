"""Image discovery, decoding and resizing, shared by training and deployment."""

from __future__ import annotations

import functools
import os
from typing import Iterator, Literal, NamedTuple, Sequence, Union

import numpy as np
from PIL import Image, ImageOps

from .errors import EdgenasError

IMAGE_SUFFIXES = (
    ".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp",
)  # fmt: skip
DECODE_ERRORS = (OSError, ValueError, SyntaxError, Image.DecompressionBombError)
"""The exceptions that Pillow raises for a missing, corrupt or oversized file."""
PADDING_VALUE = 114
"""The value of every channel in letterbox padding."""

# JPEGs decode several times faster at a reduced scale. The minimum side is a constant, not the
# model's input size, so that one decoded image serves every input size.
_MIN_DRAFT_SIDE = 512
_EXIF_ORIENTATION_TAG = 0x0112
_TRANSPOSED_ORIENTATIONS = (5, 6, 7, 8)
_BILINEAR = 2  # the constant's name differs between the Pillow versions that JetPack ships
_IGNORED_PREFIXES = (".", "__MACOSX", "@eaDir")

ImageSource = Union[str, "os.PathLike[str]", np.ndarray, Image.Image]
ResizeMode = Literal["stretch", "letterbox"]
RESIZE_MODES = ("stretch", "letterbox")


class ImageTransform(NamedTuple):
    """The map from an upright original image to the model's input: `original * scale + padding`."""

    original_size: tuple[int, int]
    """(height, width) at full resolution."""
    scale: tuple[float, float]
    """(vertical, horizontal) input pixels per original pixel."""
    padding: tuple[int, int]
    """(top, left) in input pixels."""

    @property
    def resized_size(self) -> tuple[int, int]:
        """The (height, width) that the image occupies in the input, excluding the padding."""
        (height, width), (scale_y, scale_x) = self.original_size, self.scale
        return round(height * scale_y), round(width * scale_x)

    def map_boxes_to_input(self, boxes: np.ndarray) -> np.ndarray:
        """Map (..., 4) x1, y1, x2, y2 boxes from original pixels to input pixels."""
        mapped: np.ndarray = boxes * _expand_to_box(self.scale) + _expand_to_box(self.padding)
        return mapped

    def map_boxes_to_original(self, boxes: np.ndarray) -> np.ndarray:
        """Map (..., 4) x1, y1, x2, y2 boxes from input pixels to original pixels, clipping them."""
        mapped = (boxes - _expand_to_box(self.padding)) / _expand_to_box(self.scale)
        clipped: np.ndarray = np.clip(mapped, 0, _expand_to_box(self.original_size))
        return clipped


def _expand_to_box(vertical_horizontal: tuple[float, float]) -> np.ndarray:
    vertical, horizontal = vertical_horizontal
    return np.array([horizontal, vertical, horizontal, vertical], np.float32)


def create_transform(
    original_size: Sequence[int] | np.ndarray, input_size: Sequence[int], resize_mode: ResizeMode
) -> ImageTransform:
    """Return the transform that `resize_image` applies. Both sizes are (height, width).

    "stretch" fills the input. "letterbox" preserves the aspect ratio and centers the image.
    """
    height, width = original_size
    return _compute_transform(int(height), int(width), *input_size, resize_mode)


# Cached because a stream's frames share one size, and a small model runs in tens of microseconds.
@functools.lru_cache(maxsize=256)
def _compute_transform(
    height: int, width: int, input_height: int, input_width: int, resize_mode: ResizeMode
) -> ImageTransform:
    if resize_mode == "stretch":
        resized_height, resized_width = input_height, input_width
    elif resize_mode == "letterbox":
        scale = min(input_height / height, input_width / width)
        resized_height, resized_width = max(1, round(height * scale)), max(1, round(width * scale))
    else:
        raise ValueError(f"resize_mode must be {' or '.join(RESIZE_MODES)}, not {resize_mode!r}")
    return ImageTransform(
        (height, width),
        (resized_height / height, resized_width / width),
        ((input_height - resized_height) // 2, (input_width - resized_width) // 2),
    )


def find_images(directory: str, _ancestors: tuple[str, ...] = ()) -> Iterator[str]:
    """Yield the image paths under `directory` recursively, in name order, skipping hidden files."""
    real_path = os.path.realpath(directory)
    if real_path in _ancestors:  # a symlink cycle
        return
    for entry in sorted(os.scandir(directory), key=lambda entry: entry.name):
        if entry.name.startswith(_IGNORED_PREFIXES):
            continue
        if entry.is_dir():
            yield from find_images(entry.path, (*_ancestors, real_path))
        elif entry.name.lower().endswith(IMAGE_SUFFIXES):
            yield entry.path


def load_image(path: str | os.PathLike[str]) -> tuple[Image.Image, tuple[int, int]]:
    """Return `decode_image(path)` and the image's upright (height, width) at full resolution."""
    with Image.open(path) as file:
        width, height = full_size = file.size
        _enable_draft_decoding(file)
        is_downscaled = file.size != full_size
        file.filename = ""  # disables mmap, which scrambles a rotated TIFF in Pillow 12
        file.load()
        image = _convert_to_rgb(file)
        if not is_downscaled:
            return image, (image.height, image.width)
        is_transposed = file.getexif().get(_EXIF_ORIENTATION_TAG) in _TRANSPOSED_ORIENTATIONS
        return image, (width, height) if is_transposed else (height, width)


def decode_image(path: str | os.PathLike[str]) -> Image.Image:
    """Decode a file as upright 8-bit RGB, compositing any transparency over white.

    A large JPEG is decoded at a reduced scale.
    """
    return load_image(path)[0]


def count_decoded_pixels(path: str | os.PathLike[str]) -> int:
    """Return the pixel count of `decode_image(path)`, reading only the file's header."""
    with Image.open(path) as file:
        _enable_draft_decoding(file)
        return file.width * file.height


def _enable_draft_decoding(file: Image.Image) -> None:
    file.draft(None, (_MIN_DRAFT_SIDE, _MIN_DRAFT_SIDE))


def _convert_to_rgb(image: Image.Image) -> Image.Image:
    if image.getexif().get(_EXIF_ORIENTATION_TAG, 1) != 1:
        image = ImageOps.exif_transpose(image)
    if image.mode == "F":
        raise ValueError(
            "floating-point pixels have no fixed range; save the image with 8 or 16 bits"
        )
    if image.mode.startswith("I"):  # Pillow's own conversion would clip 16-bit values at 255
        image = Image.fromarray((np.asarray(image) / 257).round().clip(0, 255).astype(np.uint8))
    if image.mode in ("LA", "PA", "RGBA") or "transparency" in image.info:
        background = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(background, image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _convert_frame(frame: np.ndarray) -> Image.Image:
    if not isinstance(frame, np.ndarray):
        actual = type(frame).__name__
    elif frame.dtype != np.uint8 or frame.shape[2:] != (3,) or not frame.size:
        actual = f"{frame.dtype} of {frame.shape}"
    else:
        return Image.fromarray(frame)
    raise EdgenasError(f"A frame must be a uint8 array of height x width x 3, not {actual}.")


def resize_image(
    image: Image.Image,
    size: tuple[int, int],
    resize_mode: ResizeMode = "stretch",
    original_size: Sequence[int] | np.ndarray | None = None,
) -> np.ndarray:
    """Resize an RGB image to `size` (height, width) and return it as uint8 HWC.

    Pass `original_size` from `load_image`, so that the letterbox matches `create_transform` even
    if draft decoding rounded the aspect ratio.
    """
    height, width = size
    if resize_mode == "stretch":
        return np.asarray(image.resize((width, height), _BILINEAR))
    if original_size is None:
        original_size = image.height, image.width
    transform = create_transform(original_size, size, resize_mode)
    (top, left), (resized_height, resized_width) = transform.padding, transform.resized_size
    pixels = np.full((height, width, 3), PADDING_VALUE, np.uint8)
    resized = image.resize((resized_width, resized_height), _BILINEAR)
    pixels[top : top + resized_height, left : left + resized_width] = np.asarray(resized)
    return pixels


def preprocess_image(
    source: ImageSource,
    size: tuple[int, int],
    resize_mode: ResizeMode = "stretch",
    bgr: bool = False,
) -> tuple[np.ndarray, ImageTransform]:
    """Return a file, PIL image or frame as uint8 HWC RGB of `size`, and the transform applied.

    `bgr` gives the channel order of a frame, and does not apply to the other sources.
    """
    if isinstance(source, np.ndarray) or not isinstance(source, (str, Image.Image, os.PathLike)):
        image = _convert_frame(source)
        height, width = source.shape[:2]
    elif isinstance(source, Image.Image):
        image, bgr = _convert_to_rgb(source), False
        width, height = image.size
    else:
        try:
            (image, (height, width)), bgr = load_image(source), False
        except DECODE_ERRORS as error:
            raise EdgenasError(f"{os.fspath(source)} cannot be read ({error})") from error
    pixels = resize_image(image, size, resize_mode, (height, width))
    transform = _compute_transform(height, width, size[0], size[1], resize_mode)
    return pixels[..., ::-1] if bgr else pixels, transform


def to_model_input(pixels: np.ndarray) -> np.ndarray:
    """Convert uint8 NHWC pixels to float32 NCHW in 0..1."""
    return np.ascontiguousarray(pixels.transpose(0, 3, 1, 2), np.float32) / np.float32(255)
