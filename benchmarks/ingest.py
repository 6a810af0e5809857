"""Measures the time and memory to ingest many small images, or large ones, under a memory budget.

Every kind also runs at a fifth of its count, to show that the time is linear in the count. The
time is from the start of `edgenas search` to the run's first event, which covers listing, decoding,
duplicate detection and splitting.
"""

import argparse
import contextlib
import io
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
from outside import COMMAND
from PIL import Image

COUNT_AND_SIZE_BY_KIND = {"small": (500_000, (32, 32)), "large": (5_000, (4000, 3000))}
# Large images are hard links to this many distinct files, which avoids writing 15 GB.
DISTINCT_LARGE_FILE_COUNT = 50
CLASS_COUNT = 10


def create_jpeg(rng: np.random.Generator, size: tuple[int, int]) -> bytes:
    """Return a JPEG of smooth shapes with sensor noise. `size` is (width, height)."""
    coarse = Image.fromarray(rng.integers(20, 236, (6, 6, 3), np.uint8))
    pixels = np.asarray(coarse.resize(size, Image.Resampling.BICUBIC)).clip(8, 247)
    file = io.BytesIO()
    Image.fromarray(pixels + rng.integers(0, 8, (*pixels.shape[:2], 1), np.uint8)).save(
        file, "JPEG", quality=92
    )
    return file.getvalue()


def get_image_path(root: Path, index: int) -> Path:
    return root / f"{index % CLASS_COUNT}/{index}.jpg"


def write_dataset(root: Path, count: int, size: tuple[int, int]) -> None:
    rng = np.random.default_rng(0)
    distinct_count = DISTINCT_LARGE_FILE_COUNT if max(size) > 1000 else count
    for label in range(CLASS_COUNT):
        (root / str(label)).mkdir(parents=True)
    for index in range(count):
        if index < distinct_count:
            get_image_path(root, index).write_bytes(create_jpeg(rng, size))
        else:
            get_image_path(root, index).hardlink_to(get_image_path(root, index % distinct_count))


def measure_ingest(data: Path, work_directory: Path, memory_budget: str) -> str:
    """Run a search on `data` until its first event, and return a line of measurements."""
    run_directory, cache_directory = work_directory / "run", work_directory / "cache"
    options = "--profile", "cpu", "--data", data, "--memory-budget", memory_budget
    process = psutil.Popen(
        [*COMMAND, "search", *options, "--out", run_directory],
        env=os.environ | {"EDGENAS_CACHE": str(cache_directory)},
        stderr=subprocess.PIPE,
        text=True,
    )
    start_s, peak_bytes, event_log = time.monotonic(), 0, run_directory / "events.jsonl"
    psutil.cpu_percent()
    while process.poll() is None and not (event_log.exists() and event_log.stat().st_size):
        with contextlib.suppress(psutil.Error):
            processes = [process, *process.children(recursive=True)]
            peak_bytes = max(peak_bytes, sum(member.memory_info().rss for member in processes))
        time.sleep(0.1)
    elapsed_s, cpu_percent = time.monotonic() - start_s, psutil.cpu_percent()
    process.kill()
    log = process.communicate()[1]
    if not event_log.exists():
        sys.exit(log)
    for directory in (run_directory, cache_directory):
        shutil.rmtree(directory)
    return (
        f"{elapsed_s:.1f} s, peak {peak_bytes / 2**30:.2f} GiB of {memory_budget}, "
        f"cores {cpu_percent:.0f}% busy, {log.count('Reading images')} progress lines"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "work_directory", type=Path, help="where the images are generated and reused"
    )
    parser.add_argument(
        "--kinds", nargs="*", choices=COUNT_AND_SIZE_BY_KIND, default=list(COUNT_AND_SIZE_BY_KIND)
    )
    parser.add_argument("--memory-budget", default="2GiB")
    arguments = parser.parse_args()
    for kind in arguments.kinds:
        max_count, size = COUNT_AND_SIZE_BY_KIND[kind]
        for count in (max_count // 5, max_count):
            data = arguments.work_directory / f"{kind}-{count}"
            if not data.exists():
                write_dataset(data, count, size)
            result = measure_ingest(data, arguments.work_directory, arguments.memory_budget)
            print(f"{count:,} {kind}: {result}", flush=True)


if __name__ == "__main__":
    main()
