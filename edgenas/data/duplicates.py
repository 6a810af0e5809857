"""Detection of exact copies and near-copies of images, from their thumbnails.

An image's descriptor is its thumbnail, normalized for brightness and contrast. Two images are
near-copies if their descriptors are close. The threshold is higher for images that are adjacent in
name order, because those are often consecutive frames of a video.
"""

import re
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from scipy.fft import dct
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree

from edgenas.data.pixels import PixelFile

THUMBNAIL_SIZE = (16, 16)
BYTES_PER_COMPARED_IMAGE = 400
# Euclidean distances between descriptors of unit length.
_MAX_DISTANCE, _MAX_ADJACENT_DISTANCE = 0.11, 0.33
# In 8-bit intensity levels.
_MAX_MEAN_COLOR_DIFFERENCE = 40
_MIN_CONTRAST = 2
# JPEG preserves luma far better than chroma, so chroma has a lower weight.
_RGB_TO_LUMA_CHROMA = np.array([[0.52, 1.02, 0.2], [0.2, -0.2, 0], [0.1, 0.1, -0.2]], np.float32)
_KEY_FREQUENCY_COUNT = 4
_NEIGHBOR_COUNT = 6
_BATCH_SIZE = 4096


def find_copies(thumbnails: PixelFile, checksums: Sequence[int]) -> np.ndarray:
    """Return, for every image, the row of the first image that has identical pixels."""
    # A 32-bit checksum alone has collisions among a million images.
    thumbnail_hashes = [
        thumbnails[rows].reshape(len(rows), -1, 48).sum(axis=1) @ np.arange(1, 49)
        for rows in _iterate_batches(len(checksums))
    ]
    keys = np.array(checksums, np.uint64) << np.uint64(32)
    keys |= np.concatenate(thumbnail_hashes).astype(np.uint64)
    _, first_rows, inverse = np.unique(keys, return_index=True, return_inverse=True)
    return first_rows[inverse]


def find_near_copies(
    thumbnails: PixelFile,
    paths: Sequence[str],
    copy_ids: np.ndarray,
    on_progress: Callable[[float], None],
) -> np.ndarray:
    """Return every image's connected component in the graph whose edges join near-copies.

    `copy_ids` is the result of `find_copies`.
    """
    count = len(paths)
    rows_by_name = np.array(sorted(range(count), key=lambda row: _get_natural_key(paths[row])))
    edges = [np.stack([np.arange(count), copy_ids])]
    for indices in _iterate_batches(count - 1):
        adjacent_rows = rows_by_name[indices], rows_by_name[indices + 1]
        edges.append(_select_close_pairs(thumbnails, *adjacent_rows, _MAX_ADJACENT_DISTANCE))
        on_progress(indices[-1] / count / 2)

    # A projection never increases a distance, so the search among the keys misses no close pair.
    keys = np.concatenate([_compute_keys(thumbnails[rows]) for rows in _iterate_batches(count)])
    unique_rows = np.unique(copy_ids)
    tree = KDTree(keys[unique_rows], leafsize=64, balanced_tree=False)
    for indices in _iterate_batches(len(unique_rows)):
        on_progress((1 + indices[-1] / len(unique_rows)) / 2)
        queries = tree.indices[indices]  # in tree order, consecutive queries visit the same leaves
        _, neighbors = tree.query(
            tree.data[queries], _NEIGHBOR_COUNT, distance_upper_bound=_MAX_DISTANCE, workers=-1
        )
        is_candidate = (neighbors < len(unique_rows)) & (neighbors != queries[:, None])
        query_indices, ranks = np.nonzero(is_candidate)
        query_rows = unique_rows[queries[query_indices]]
        neighbor_rows = unique_rows[neighbors[query_indices, ranks]]
        edges.append(_select_close_pairs(thumbnails, query_rows, neighbor_rows, _MAX_DISTANCE))
    first_rows, second_rows = np.hstack(edges)
    weights = np.ones(len(first_rows), bool)
    graph = coo_array((weights, (first_rows, second_rows)), shape=(count, count))
    return connected_components(graph, directed=False)[1]


def _iterate_batches(count: int) -> Iterator[np.ndarray]:
    """Yield the indices from 0 to `count` - 1, in batches."""
    for start in range(0, count, _BATCH_SIZE):
        yield np.arange(start, min(start + _BATCH_SIZE, count))


def _get_natural_key(path: str) -> str:
    """Return a sort key that orders frame9 before frame10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(12), path)


def _compute_descriptors(pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the N x 3 x pixels descriptors and the N x 3 mean colors of NHWC thumbnails."""
    values = pixels.reshape(len(pixels), -1, 3).transpose(0, 2, 1).astype(np.float32, order="C")
    mean_colors = values.mean(axis=2)
    values -= mean_colors[..., None]
    values = _RGB_TO_LUMA_CHROMA @ values
    min_norm = _MIN_CONTRAST * values[0].size ** 0.5
    norms = np.sqrt(np.einsum("ncp,ncp->n", values, values))
    return values / np.maximum(norms, min_norm)[:, None, None], mean_colors


def _compute_keys(pixels: np.ndarray) -> np.ndarray:
    """Return the k-d tree keys: the lowest DCT coefficients of the luma, except DC."""
    descriptors, _ = _compute_descriptors(pixels)
    luma = descriptors[:, 0].reshape(-1, *THUMBNAIL_SIZE)
    identity = np.eye(THUMBNAIL_SIZE[0], dtype=np.float32)
    basis = dct(identity, axis=0, norm="ortho")[:_KEY_FREQUENCY_COUNT]
    return (basis @ luma @ basis.T).reshape(len(luma), -1)[:, 1:]


def _select_close_pairs(
    thumbnails: PixelFile, first_rows: np.ndarray, second_rows: np.ndarray, max_distance: float
) -> np.ndarray:
    """Return the 2 x K pairs of rows that are within `max_distance` and have a similar color."""
    is_close = np.zeros(len(first_rows), bool)
    for indices in _iterate_batches(len(first_rows)):
        differences, first_colors = _compute_descriptors(thumbnails[first_rows[indices]])
        second_descriptors, second_colors = _compute_descriptors(thumbnails[second_rows[indices]])
        differences -= second_descriptors
        color_differences = np.abs(first_colors - second_colors).max(axis=1)
        is_close[indices] = np.einsum("ncp,ncp->n", differences, differences) < max_distance**2
        is_close[indices] &= color_differences < _MAX_MEAN_COLOR_DIFFERENCE
    return np.stack([first_rows[is_close], second_rows[is_close]])
