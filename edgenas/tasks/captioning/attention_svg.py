"""Draws the attention map of each word of a caption. SVG text supports every writing system."""

import base64
import html
import io
import math

import numpy as np
from PIL import Image

from edgenas.runner.predictors.captioner import Caption
from edgenas.runner.text import escape_unprintable

_LONG_SIDE_PX = 192
_MIN_SIDE_PX = 96
_GAP_PX = 8
_LABEL_HEIGHT_PX = 28
_COLUMN_COUNT = 5
_MAX_MASK_OPACITY = 0.85


def render_attention_svg(image: Image.Image, caption: Caption) -> str:
    """Return a grid with `image`, then one copy per word, darkened where its attention is low."""
    width, height = (
        max(round(_LONG_SIDE_PX * side / max(image.size)), _MIN_SIDE_PX) for side in image.size
    )
    size_attributes = f'width="{width}" height="{height}" preserveAspectRatio="none"'
    tiles = [("", "")]
    for word, attention in zip(caption.words, caption.attention, strict=True):
        mask_url = _encode_data_url(_create_mask(attention, (width // 4, height // 4)), "png")
        tiles.append((word, f'<image {size_attributes} href="{mask_url}"/>'))

    column_width, row_height = width + _GAP_PX, height + _LABEL_HEIGHT_PX + _GAP_PX
    svg_width = column_width * min(len(tiles), _COLUMN_COUNT) + _GAP_PX
    svg_height = row_height * math.ceil(len(tiles) / _COLUMN_COUNT)
    photo_url = _encode_data_url(image.resize((2 * width, 2 * height), reducing_gap=2), "jpeg")
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{svg_width}" height="{svg_height}" '
        f'viewBox="0 0 {svg_width} {svg_height}" '
        'font-family="system-ui, sans-serif" font-size="17">',
        f"<title>{_escape_text(caption.text)}</title>",
        f'<defs><image id="photo" {size_attributes} href="{photo_url}"/></defs>',
        '<rect width="100%" height="100%" fill="white"/>',
    ]
    for index, (word, overlay) in enumerate(tiles):
        row, column = divmod(index, _COLUMN_COUNT)
        x, y = _GAP_PX + column * column_width, _LABEL_HEIGHT_PX + row * row_height
        lines.append(
            f'<g transform="translate({x} {y})">'
            f'<text y="-7">{_escape_text(word)}</text><use href="#photo"/>{overlay}</g>'
        )
    return "\n".join([*lines, "</svg>\n"])


def _create_mask(attention: np.ndarray, size: tuple[int, int]) -> Image.Image:
    """Return a black image of `size` (width, height) that is transparent at the attention peak."""
    pixels = np.zeros((*attention.shape, 2), np.uint8)
    attention_range = np.ptp(attention) or 1
    pixels[..., 1] = 255 * _MAX_MASK_OPACITY * (attention.max() - attention) / attention_range
    return Image.fromarray(pixels).resize(size, Image.Resampling.BICUBIC)


def _escape_text(text: str) -> str:
    return html.escape(escape_unprintable(text))


def _encode_data_url(image: Image.Image, image_format: str) -> str:
    buffer = io.BytesIO()
    image.save(buffer, image_format)
    return f"data:image/{image_format};base64,{base64.b64encode(buffer.getvalue()).decode()}"
