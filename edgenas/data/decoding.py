"""Parallel image decoding. Worker processes import this module, so it must not import torch."""

import math
import os
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass

import loky
import numpy as np

from edgenas.core.records import ImageSize
from edgenas.data.pixels import PixelFormat
from edgenas.data.sources import open_image_source
from edgenas.device.guard import MemoryGuard
from edgenas.device.processes import exit_with_parent
from edgenas.runner.images import DECODE_ERRORS, ImageTransform, ResizeMode, resize_image

# Work is measured in file bytes. Opening a file takes about as long as decoding this many.
_FILE_OVERHEAD_BYTES = 10_000
_CHUNK_FILE_BYTES = 4_000_000
_MAX_CHUNK_PIXELS = 4_000_000
_MIN_PARALLEL_CHUNKS = 30
_CHUNKS_IN_FLIGHT_PER_WORKER = 2
_WORKER_BASE_BYTES = 100 * 2**20
_BYTES_PER_DECODED_PIXEL = 16  # 4 in Pillow, times the copies that alpha compositing makes
_INSPECTED_FILE_COUNT = 16


@dataclass
class Chunk:
    """The result of decoding consecutive paths. Its arrays hold the readable images, in order."""

    pixels: list[np.ndarray]
    """One uint8 NHWC array per format."""
    unreadable: dict[str, str]
    """The decoding error of every path that is missing from `pixels`."""
    original_sizes: np.ndarray
    """int32, N x 2: the height and width of each upright image at full resolution."""
    formats: Sequence[PixelFormat]

    def get_transforms(self, size_index: int = 0) -> list[ImageTransform]:
        """Return the transform from each original image to its row of `pixels[size_index]`."""
        return self.formats[size_index].create_transforms(self.original_sizes)


def decode_all(
    root: str,
    paths: Sequence[str],
    sizes: Sequence[ImageSize],
    guard: MemoryGuard,
    file_bytes: np.ndarray | None = None,
    resize_mode: ResizeMode = "stretch",
) -> Iterator[Chunk]:
    """Call `decode_to_formats` with the same `resize_mode` for all `sizes`."""
    formats = [PixelFormat((height, width), resize_mode) for height, width in sizes]
    return decode_to_formats(root, paths, formats, guard, file_bytes)


def decode_to_formats(
    root: str,
    paths: Sequence[str],
    formats: Sequence[PixelFormat],
    guard: MemoryGuard,
    file_bytes: np.ndarray | None = None,
) -> Iterator[Chunk]:
    """Decode every image once, resize it to all `formats`, and yield chunks in path order.

    Uses as many worker processes as fit in the memory budget of `guard`. `file_bytes` holds the
    file sizes of `paths`, if the caller has already read them.
    """
    if file_bytes is None:
        file_bytes = open_image_source(root).get_file_stamps(paths)[:, 0]
    pixels_per_image = sum(math.prod(size) for size, _ in formats)
    max_length_by_work = _CHUNK_FILE_BYTES // (int(file_bytes.mean()) + _FILE_OVERHEAD_BYTES)
    chunk_length = max(1, min(max_length_by_work, _MAX_CHUNK_PIXELS // pixels_per_image))
    pending = deque(
        paths[start : start + chunk_length] for start in range(0, len(paths), chunk_length)
    )

    largest_files = [paths[index] for index in np.argsort(-file_bytes)[:_INSPECTED_FILE_COUNT]]
    max_pixel_count, largest_path = max((_count_pixels(root, path), path) for path in largest_files)
    chunk_bytes = 3 * chunk_length * pixels_per_image
    decoder_bytes = max_pixel_count * _BYTES_PER_DECODED_PIXEL + 2 * chunk_bytes
    description = f"Decoding images as large as {largest_path!r}"
    guard.require_memory(decoder_bytes, description)
    in_flight_bytes = 2 * _CHUNKS_IN_FLIGHT_PER_WORKER * chunk_bytes
    worker_bytes = _WORKER_BASE_BYTES + decoder_bytes + in_flight_bytes
    worker_count = min(loky.cpu_count(), guard.read().available_bytes // worker_bytes)
    if worker_count > 1 and len(pending) >= _MIN_PARALLEL_CHUNKS:
        yield from _decode_in_workers(root, pending, formats, worker_count, guard)
    for chunk_paths in pending:
        guard.require_memory(decoder_bytes, description)
        yield _decode_chunk(root, chunk_paths, formats)


def format_unreadable(unreadable: dict[str, str], max_count: int = 10) -> str:
    """Return the first `max_count` paths and their decoding errors, for a message."""
    items = [f"{path!r} ({reason})" for path, reason in list(unreadable.items())[:max_count]]
    return ", ".join(items) + (", and more" if len(unreadable) > max_count else "")


def _count_pixels(root: str, path: str) -> int:
    try:
        return open_image_source(root).count_pixels(path)
    except DECODE_ERRORS:  # _decode_chunk reports the error
        return 0


def _decode_in_workers(
    root: str,
    pending: deque[Sequence[str]],
    formats: Sequence[PixelFormat],
    worker_count: int,
    guard: MemoryGuard,
) -> Iterator[Chunk]:
    """Decode and remove chunks from `pending`. If memory runs out, leave the rest in `pending`."""
    pool = loky.ProcessPoolExecutor(
        worker_count, initializer=exit_with_parent, initargs=(os.getpid(),)
    )
    in_flight: deque[Future[Chunk]] = deque()
    max_in_flight = _CHUNKS_IN_FLIGHT_PER_WORKER * worker_count
    try:
        pool.submit(int).result()  # the first task starts the workers
        guard.sensor.find_children()
        while pending and guard.poll().available_bytes > 0:
            while len(in_flight) < min(max_in_flight, len(pending)):
                in_flight.append(pool.submit(_decode_chunk, root, pending[len(in_flight)], formats))
            yield in_flight.popleft().result()
            pending.popleft()
    except loky.BrokenProcessPool:
        return  # the kernel's OOM killer terminated a worker
    finally:
        pool.shutdown(kill_workers=True)


def _decode_chunk(root: str, paths: Sequence[str], formats: Sequence[PixelFormat]) -> Chunk:
    source = open_image_source(root)
    arrays = [np.empty((len(paths), *size, 3), np.uint8) for size, _ in formats]
    original_sizes: list[ImageSize] = []
    unreadable = {}
    for path in paths:
        try:
            image, original_size = source.load_image(path)
        except DECODE_ERRORS as error:
            reason = getattr(error, "strerror", None) or str(error)
            unreadable[path] = reason.removesuffix(" " + repr(f"{root}/{path}"))
            continue
        row = len(original_sizes)
        for array, (size, resize_mode) in zip(arrays, formats, strict=True):
            array[row] = resize_image(image, size, resize_mode, original_size)
        original_sizes.append(original_size)
    pixels = [array[: len(original_sizes)] for array in arrays]
    return Chunk(pixels, unreadable, np.array(original_sizes, np.int32).reshape(-1, 2), formats)
