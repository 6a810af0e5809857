"""Time the user-facing operations, as commands and from Python.

Usage: python benchmarks/commands.py WORK_DIRECTORY IMAGE_DIRECTORY...

There are two runs on the bundled sample: one with a typical number of candidates, and one with ten
times as many. For each image directory, a search is timed until its first progress line, and then
all images are predicted. Runs already in WORK_DIRECTORY are reused.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import bare_predict
import numpy as np
from outside import COMMAND, run_edgenas

import edgenas
from edgenas.runner.images import find_images

TYPICAL_CANDIDATE_COUNT, ROUND_COUNT = 36, 5


def time_call_s(function):
    start_s = time.perf_counter()
    function()
    return time.perf_counter() - start_s


def time_interleaved_s(*functions):
    """Return the median seconds of each function, over interleaved rounds."""
    return np.median([list(map(time_call_s, functions)) for _ in range(ROUND_COUNT)], axis=0)


def wait_for_first_progress(data):
    """Start a search with an empty cache, and kill it after its first line of progress."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        options = ["--profile", "cpu", "--data", data, "--out", f"{temporary_directory}/run"]
        environment = os.environ | {"EDGENAS_CACHE": temporary_directory}
        command = [*COMMAND, "search", *options]
        with subprocess.Popen(command, stderr=subprocess.PIPE, env=environment) as process:
            assert process.stderr is not None
            process.stderr.readline()
            process.kill()


def is_candidate_line(line):
    return '"candidate"' in line[:30]


def resume_last_candidate(run_directory):
    """Resume a copy of the run from before its last candidate, until it logs one candidate."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        copy_directory = Path(temporary_directory, "run")
        shutil.copytree(run_directory, copy_directory, copy_function=os.link)
        log_path = copy_directory / "events.jsonl"
        lines = log_path.read_text().splitlines(keepends=True)
        line_count = max(index for index, line in enumerate(lines) if is_candidate_line(line))
        log_path.unlink()  # a hard link to the original log
        log_path.write_text("".join(lines[:line_count]))

        def has_new_candidate():
            return any(map(is_candidate_line, log_path.read_text().splitlines()[line_count:]))

        command = [*COMMAND, "search", "--resume", str(copy_directory), "--quiet"]
        with subprocess.Popen(command) as process:
            while process.poll() is None and not has_new_candidate():
                time.sleep(0.05)
            process.kill()


def report_run_operations(run_directory, candidate_count):
    """Print the times of export, report and resume, on a run of `candidate_count` candidates."""
    if not run_directory.exists():
        edgenas.search(
            profile="cpu",
            latency_budget=0.05,
            evaluations=candidate_count,
            epochs=0.1,
            final_epochs=1,
            out=run_directory,
            quiet=True,
        )
    operations = [
        ("export", ["--quiet"], partial(edgenas.export, run_directory, quiet=True)),
        ("report", [], partial(edgenas.write_report, run_directory)),
    ]
    for name, options, call_api in operations:
        run_command = partial(run_edgenas, name, run_directory, *options)
        command_s, api_s = time_interleaved_s(run_command, call_api)
        print(f"{name}, {candidate_count} candidates: {command_s:.2f} s; from Python {api_s:.2f} s")
    (resume_s,) = time_interleaved_s(partial(resume_last_candidate, run_directory))
    print(f"resume, {candidate_count} candidates: {resume_s:.2f} s")


def report_image_operations(bundle_directory, image_directory):
    """Print the time to a search's first progress, and of predict against the bare baselines."""
    bare_command = [sys.executable, bare_predict.__file__, bundle_directory, image_directory]
    progress_s, bare_loop_s, api_s, bare_script_s, command_s = time_interleaved_s(
        partial(wait_for_first_progress, image_directory),
        partial(bare_predict.predict, bundle_directory, image_directory),
        lambda: list(edgenas.predict(bundle_directory, image_directory)),
        partial(subprocess.check_output, bare_command),
        partial(run_edgenas, "predict", bundle_directory, image_directory),
    )
    print(
        f"{len(list(find_images(image_directory))):,} images: first progress {progress_s:.2f} s; "
        f"predict from Python, bare {bare_loop_s:.2f} s, edgenas {api_s:.2f} s; "
        f"as a command, bare {bare_script_s:.2f} s, edgenas {command_s:.2f} s"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work_directory", type=Path)
    parser.add_argument("image_directories", nargs="+")
    arguments = parser.parse_args()
    for command in (["--help"], ["search", "--help"]):
        print(*command, f"{time_interleaved_s(partial(run_edgenas, *command))[0]:.2f} s")
    for candidate_count in (TYPICAL_CANDIDATE_COUNT, 10 * TYPICAL_CANDIDATE_COUNT):
        report_run_operations(arguments.work_directory / str(candidate_count), candidate_count)
    bundle_directory = arguments.work_directory / str(TYPICAL_CANDIDATE_COUNT) / "bundle"
    for image_directory in arguments.image_directories:
        report_image_operations(bundle_directory, image_directory)


if __name__ == "__main__":
    main()
