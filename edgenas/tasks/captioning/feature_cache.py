"""A frozen encoder's feature maps, computed once and cached beside the decoded images."""

import hashlib
import json
import math
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch

from edgenas.core.errors import EdgenasError
from edgenas.core.records import Architecture
from edgenas.data.cache_entries import get_cache_entry, require_disk_space
from edgenas.data.loader import to_network_input
from edgenas.data.pixels import PixelFile
from edgenas.device.guard import MemoryGuard
from edgenas.tasks.captioning.model import Encoder
from edgenas.training.model import dump_tensors
from edgenas.training.step.footprint import Workload, measure_footprint
from edgenas.training.step.planner import estimate_inference_bytes, select_inference_batch_size

_FILE_NAME, _DTYPE = "maps", "float16"
# On a CPU, a larger batch exceeds the processor's cache, and is slower.
_MAX_BATCH_PIXELS = {"cpu": 2**18, "cuda": 2**22}


def cache_feature_maps(
    encoder: Encoder,
    architecture: Architecture,
    pixels: PixelFile,
    device: str,
    guard: MemoryGuard,
    on_progress: Callable[[float], None],
) -> PixelFile:
    """Return a file with the feature map of each row of `pixels`. `encoder` ends on the CPU."""
    image_count, channels = pixels.shape[0], encoder.channels[-1]

    @torch.no_grad()
    def write_maps(directory: Path) -> None:
        map_bytes = math.prod(encoder.grid) * channels * np.dtype(_DTYPE).itemsize
        require_disk_space(directory, image_count * map_bytes, "The encoder's features")
        batch_size = prepare_encoder(encoder, device, guard)
        with (directory / _FILE_NAME).open("wb") as file:
            for start in range(0, image_count, batch_size):
                rows = np.arange(start, min(start + batch_size, image_count))
                images = to_network_input(torch.from_numpy(pixels[rows]).to(device))
                maps = encoder(images).permute(0, 2, 3, 1).half()
                if not maps.isfinite().all():
                    raise EdgenasError(
                        f"The frozen encoder's features overflow {_DTYPE}, in which they are "
                        "cached. Pass --fine-tune, which uses no cache."
                    )
                file.write(maps.contiguous().cpu().numpy().data)
                on_progress(start / image_count)
        encoder.cpu()

    # The name of the images' directory is a hash of their content.
    identity = json.dumps([architecture, pixels.path.parts[-2:], device], sort_keys=True).encode()
    key = hashlib.sha256(identity + dump_tensors(encoder.state_dict())).hexdigest()
    directory = get_cache_entry("features", key[:32], write_maps)
    return PixelFile(directory / _FILE_NAME, encoder.grid, channels, _DTYPE)


def prepare_encoder(
    encoder: Encoder, device: str, guard: MemoryGuard, extra_bytes_per_image: float = 0
) -> int:
    """Move `encoder` to `device` for inference, and return a batch size that fits in memory."""
    encoder.eval().to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    sample = torch.zeros(1, 3, *encoder.input_size)
    footprint = measure_footprint(Workload(encoder, [], encoder, [sample]), device, "off")
    image_bytes = estimate_inference_bytes(footprint) + extra_bytes_per_image
    guard.require_memory(round(image_bytes), "Running the encoder")
    batch_size = select_inference_batch_size(image_bytes, guard.read().available_bytes)
    return min(batch_size, max(_MAX_BATCH_PIXELS[device] // math.prod(encoder.input_size), 1))
