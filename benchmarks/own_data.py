"""Compare a search on a few thousand photos with fine-tuning MobileNetV3-Small.

The reference is that network at 224 px, fine-tuned for 6 epochs. One search has half of its latency
as the budget, and a shorter search a quarter. For each search, the baseline is the same network,
fine-tuned for the same time at a lower resolution. All models are timed in interleaved rounds in
bare ONNX Runtime. Results already in the work directory are reused.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from outside import COMMAND, measure_interleaved_ms

import edgenas
from edgenas.core.units import parse_seconds


class TrainedModel(NamedTuple):
    """An ONNX file, and a report that has its `test_accuracy` and `epochs`."""

    path: Path
    report: dict


def fine_tune_baseline(data: Path, output_stem: Path, *options: object) -> TrainedModel:
    report_path = output_stem.with_suffix(".json")
    if not report_path.exists():
        script = Path(__file__).with_name("fine_tuning.py")
        subprocess.run([sys.executable, script, data, output_stem, *map(str, options)], check=True)
    return TrainedModel(output_stem.with_suffix(".onnx"), json.loads(report_path.read_text()))


def run_search(data: Path, run_directory: Path, budget_ms: float, time_limit: str) -> None:
    if not run_directory.exists():
        options = [
            "--data",
            str(data),
            "--latency-budget",
            f"{budget_ms:.3f}",
            "--time",
            time_limit,
        ]
        command = [*COMMAND, "search", "--profile", "cpu", "--out", str(run_directory)]
        subprocess.run([*command, *options], check=True)


def export_model(run_directory: Path, candidate_id: int | None = None) -> TrainedModel:
    bundle = edgenas.export(run_directory, candidate=candidate_id, quiet=True)
    return TrainedModel(bundle.path / "model.onnx", bundle.report)


def select_faster_candidate(front: list[dict], latency_ratio: float) -> int:
    """Return the most accurate candidate with at most `latency_ratio` of the winner's latency."""
    winner_ms = next(member for member in front if member["winner"])["latency_p50_ms"]
    faster = [member for member in front if member["latency_p50_ms"] <= latency_ratio * winner_ms]
    return max(faster, key=lambda member: member["val_accuracy"])["candidate"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a directory that contains train and test")
    parser.add_argument("work_directory", type=Path)
    parser.add_argument("--times", nargs=2, default=["30m", "5m"], help="of the two searches")
    arguments = parser.parse_args()
    data, work_directory = arguments.data, arguments.work_directory
    work_directory.mkdir(parents=True, exist_ok=True)
    reference = fine_tune_baseline(data, work_directory / "peer-224-short", "--epochs", 6)
    reference_ms = edgenas.measure(reference.path, profile="cpu")["latency_ms"]["p50"]
    models = {"224 px, 6 epochs": reference}
    for fraction, side, time_limit in zip((0.5, 0.25), (128, 96), arguments.times, strict=True):
        run_directory = work_directory / f"search-{fraction:g}"
        run_search(data, run_directory, fraction * reference_ms, time_limit)
        options = "--side", side, "--seconds", parse_seconds(time_limit)
        baseline = fine_tune_baseline(data, work_directory / f"peer-{side}", *options)
        winner = export_model(run_directory)
        models[f"{side} px, {time_limit}"] = baseline
        models[f"edgenas {fraction:g}x, {time_limit}"] = winner
        baseline_ms, winner_ms = measure_interleaved_ms([baseline.path, winner.path])
        if winner_ms > baseline_ms:  # also report a candidate that is as fast as the baseline
            candidate_id = select_faster_candidate(winner.report["front"], baseline_ms / winner_ms)
            models[f"  its candidate {candidate_id}"] = export_model(run_directory, candidate_id)
    latencies_ms = measure_interleaved_ms([model.path for model in models.values()])
    for (name, (_, report)), latency_ms in zip(models.items(), latencies_ms, strict=True):
        print(
            f"{name:20} {report['test_accuracy']:.1%}  {latency_ms:.3f} ms  "
            f"{latency_ms / latencies_ms[0]:.2f}x  {report['epochs']:.0f} epochs  "
            f"{report.get('network', '')}"
        )


if __name__ == "__main__":
    main()
