import numpy as np
import pytest
from PIL import Image

from edgenas.data import decoding
from edgenas.data.decoding import decode_all
from tests.support.datasets import create_exif, load_class_dataset
from tests.support.memory import MIB, create_host_guard


def test_decode_all_rejects_oversized_image_from_its_header(tmp_path):
    (tmp_path / "huge.ppm").write_bytes(b"P6 14000 14000 255 ")
    (chunk,) = decode_all(str(tmp_path), ["huge.ppm"], [(8, 8)], create_host_guard())
    assert "exceeds limit of 178956970 pixels" in chunk.unreadable["huge.ppm"]
    assert chunk.original_sizes.shape == (0, 2) and chunk.get_transforms() == []


def test_decode_all_gives_same_pixels_for_every_image_mode(tmp_path):
    gray = np.arange(48, dtype=np.uint8).reshape(6, 8) * 5
    image = Image.fromarray(gray)
    image.save(tmp_path / "gray.png")
    image.convert("P").save(tmp_path / "palette.gif")
    image.convert("RGBA").save(tmp_path / "alpha.png")
    image.convert("CMYK").save(tmp_path / "cmyk.tif")
    Image.fromarray(gray.astype(np.uint16) * 257).save(tmp_path / "16-bit.png")
    image.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "rotated.png", exif=create_exif(6))
    paths = [path.name for path in tmp_path.iterdir()]
    (chunk,) = decode_all(str(tmp_path), paths, [gray.shape], create_host_guard())
    assert chunk.original_sizes.tolist() == [[6, 8]] * len(paths)
    for path, pixels in zip(paths, chunk.pixels[0], strict=True):
        assert np.array_equal(pixels, np.dstack([gray] * 3)), path


@pytest.mark.slow
def test_decode_all_stops_workers_when_memory_budget_is_exceeded(color_dataset, monkeypatch):
    monkeypatch.setattr(decoding, "_CHUNK_FILE_BYTES", 1)
    monkeypatch.setattr(decoding.loky, "cpu_count", lambda: 2)
    paths, guard = load_class_dataset(color_dataset).train.paths, create_host_guard()
    initial_bytes, budget_bytes = guard.read().used_bytes, guard.budget_bytes
    chunk_iterator = decode_all(str(color_dataset), paths, [(16, 16)], guard)
    chunks = [next(chunk_iterator) for _ in range(10)]
    bytes_with_workers = guard.read().used_bytes
    assert bytes_with_workers > initial_bytes + 50 * MIB
    guard.budget_bytes = min(budget_bytes, bytes_with_workers - 10 * MIB)
    guard.read()
    chunks += chunk_iterator
    assert guard.read().used_bytes < guard.budget_bytes
    expected = [Image.open(color_dataset / path) for path in paths]
    assert np.array_equal(np.concatenate([chunk.pixels[0] for chunk in chunks]), expected)
