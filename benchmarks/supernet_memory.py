"""Compare a few DARTS search steps under a memory budget with the textbook implementation's.

Usage: python benchmarks/supernet_memory.py CIFAR10_DIRECTORY [--memory-budget 1.5GiB]

Each runs as a whole process, whose peak is its maximum resident set size. The time per step of
edgenas includes the first step's setup and a validation; the textbook's does not.
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path

from memory import measure_process

from edgenas.report.formatting import describe_plan
from edgenas.runs.directory import RunDirectory
from edgenas.runs.events import PlanEvent, SupernetEpochEvent

BATCH_SIZE, STEP_COUNT = 64, 4


def time_textbook_step(result_path):
    """Write the seconds of the textbook's second step to `result_path`."""
    import textbook_darts
    import torch

    search = textbook_darts.Search(8, 16, 10, "cpu")
    batch = torch.rand(BATCH_SIZE, 3, 32, 32), torch.randint(10, (BATCH_SIZE,))
    for _ in range(2):
        start_s = time.perf_counter()
        search.step(batch, batch)
    result_path.write_text(str(time.perf_counter() - start_s))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--memory-budget", default="1.5GiB")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        run_directory = Path(temporary_directory, "run")
        result_path = Path(temporary_directory, "seconds")
        edgenas_peak_bytes = measure_process(
            "-m", "edgenas", "search", "--algorithm", "darts", "--profile", "cpu", "--quiet",
            "--data", arguments.data, "--max-images", int(2 * STEP_COUNT * BATCH_SIZE / 0.85),
            "--epochs", 1, "--final-epochs", 0, "--memory-budget", arguments.memory_budget,
            "--out", run_directory,
        ).peak_bytes  # fmt: skip
        events = RunDirectory(run_directory).log.read()
        textbook_peak_bytes = measure_process(__file__, "--textbook", result_path).peak_bytes
        textbook_s = float(result_path.read_text())
    plans = [
        event for event in events if isinstance(event, PlanEvent) and "supernet" in event.summary
    ]
    epoch = next(event for event in events if isinstance(event, SupernetEpochEvent))
    edgenas_s = (epoch.elapsed_s - plans[1].elapsed_s) / epoch.steps
    print(f"Textbook: {textbook_s:.1f} s per step, {textbook_peak_bytes / 2**30:.2f} GiB")
    print(
        f"edgenas: {edgenas_s:.1f} s per step over {epoch.steps} steps, "
        f"{edgenas_peak_bytes / 2**30:.3f} GiB"
    )
    print(f"{textbook_s / edgenas_s:.2f}x, for a target of 2x:")
    for plan in plans:
        print(f"  {describe_plan(plan.to_json())}")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--textbook"]:
        time_textbook_step(Path(sys.argv[2]))
    else:
        main()
