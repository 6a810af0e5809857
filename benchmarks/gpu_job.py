"""Run the main job (search, export, predict) on a GPU, and verify that it took the tuned path.

    python benchmarks/gpu_job.py photos/ --time 3m --latency-budget 1

The tuned path is CUDA graphs, AMP and images that are resident on the GPU. The run's `plan` events
must show each of these for the final training and for at least half of all plans; otherwise the
exit status is 1. A profile that trains on the CPU has its plans reported but not checked.
"""

import argparse
import json
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import edgenas

Event = dict[str, Any]

PREDICTION_COUNT = 200
EXAMPLE_IMAGES = Path(__file__).parents[1] / "examples/images"

TUNED_PATH_FEATURES: dict[str, Callable[[Event], bool]] = {
    "CUDA graphs": lambda event: event["plan"]["cuda_graph"],
    "AMP": lambda event: event["plan"]["amp"] != "off",
    "resident images": lambda event: bool(event.get("resident_images")),
}


def find_event(events: list[Event], kind: str) -> Event:
    return next(event for event in events if event["event"] == kind)


def report_tuned_path(events: list[Event]) -> list[str]:
    """Print how often each feature of the tuned path was used, and return the missing ones."""
    plans, missing_features = [event for event in events if event["event"] == "plan"], []
    for feature, is_used in TUNED_PATH_FEATURES.items():
        used_count, is_in_final = sum(map(is_used, plans)), is_used(plans[-1])
        final_usage = "including" if is_in_final else "not in"
        print(f"{feature:22} {used_count} of {len(plans)} plans, {final_usage} the final training")
        if not is_in_final or 2 * used_count < len(plans):
            missing_features.append(feature)
    return missing_features


def report_throughput(events: list[Event]) -> None:
    """Print the candidates per minute of exploration, which includes their latency probes."""
    ladder, explored = find_event(events, "ladder"), find_event(events, "explored")
    count = sum(event["event"] == "candidate" for event in events[: events.index(explored)])
    exploration_s = explored["elapsed_s"] - ladder["elapsed_s"]
    print(
        f"{'candidates per minute':22} {60 * count / exploration_s:.1f} ({count} of "
        f"{ladder['epochs'][0]:.2g} epochs each in {exploration_s:.0f} s; the whole search took "
        f"{find_event(events, 'finished')['elapsed_s']:.0f} s)"
    )


def report_predictions(run_directory: Path, bundle_directory: Path) -> None:
    """Predict a sample of the test images, or the example images if those are not files."""
    dataset = json.loads((run_directory / "dataset.json").read_text())
    stride = max(1, len(dataset["test"]["paths"]) // PREDICTION_COUNT)
    paths = [Path(dataset["root"], path) for path in dataset["test"]["paths"][::stride]]
    if not paths[0].is_file():
        count = len(list(edgenas.predict(bundle_directory, EXAMPLE_IMAGES)))
        print(f"{'predict':22} ran on {count} example images")
        return
    labels = [dataset["classes"][index] for index in dataset["test"]["labels"][::stride]]
    pairs = zip(edgenas.predict(bundle_directory, *paths), labels, strict=True)
    correct_count = sum(prediction["label"] == label for prediction, label in pairs)
    print(f"{'predict':22} {correct_count} of {len(paths)} test images correct")


def get_training_device_name(start: Event) -> str:
    if start["device"] == "cpu":
        return start["conditions"]["device"]
    import torch

    return torch.cuda.get_device_name()


def run_job(arguments: argparse.Namespace, run_directory: Path) -> None:
    run = edgenas.search(
        profile=arguments.profile,
        data=arguments.data,
        time=arguments.time,
        latency_budget=arguments.latency_budget,
        space=arguments.space,
        max_images=arguments.max_images,
        seed=arguments.seed,
        out=run_directory,
        quiet=True,
    )
    events = [json.loads(line) for line in (run.path / "events.jsonl").read_text().splitlines()]
    start = find_event(events, "start")
    print(f"{'device':22} {get_training_device_name(start)}")
    print(f"{'winner':22} {run.winner.summary}, {run.winner.latency.p50:.3g} ms")
    report_throughput(events)
    missing_features = report_tuned_path(events)

    bundle = edgenas.export(run, quiet=True)
    report = bundle.report
    print(f"{'test accuracy':22} {report['test_accuracy']:.2%} on {report['test_images']} images")
    report_predictions(run.path, bundle.path)
    if start["device"] == "cpu":
        print(
            f"--profile {arguments.profile} trains on the CPU, so the tuned path is not required."
        )
    elif missing_features:
        sys.exit(f"The search did not take the tuned path. Missing: {', '.join(missing_features)}.")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", help="as for `edgenas search --data`")
    parser.add_argument("--profile", default="cuda-torch", help="default: %(default)s")
    parser.add_argument("--time", default="3m", help="for the search; default: %(default)s")
    parser.add_argument("--latency-budget", type=float, help="in milliseconds")
    parser.add_argument("--space", default="auto", help="default: %(default)s")
    parser.add_argument("--max-images", type=int)
    parser.add_argument("--seed", type=int)
    parser.add_argument("--out", type=Path, help="a directory to keep the run in")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="edgenas-gpu-job-") as directory_name:
        try:
            run_job(arguments, arguments.out or Path(directory_name, "run"))
        except edgenas.EdgenasError as error:
            sys.exit(str(error))


if __name__ == "__main__":
    main()
