"""Measure the test BLEU of one decoder on searched encoders, and on blank images.

The encoders are searched first: ECoProNAS and P-DARTS on CIFAR-10, and pretrained networks on
photos. No search uses the captioned images. Results already in the work directory are reused.
"""

import argparse
import csv
import json
import time
from functools import partial
from pathlib import Path

import numpy as np
from outside import run_edgenas
from PIL import Image
from trials import load_or_compute

from edgenas.tasks.captioning.bleu import compute_corpus_bleu

_BOOTSTRAP_SAMPLE_COUNT = 300
_DECODING = "beam 3"


def train_and_evaluate(run_directory, encoder, captions_path, *options):
    """Return a captioner's training seconds and the output of `edgenas caption evaluate`."""

    def run_commands():
        start_s = time.monotonic()
        run_edgenas(
            "caption", "train", encoder, "--data", captions_path, "--profile", "cpu",
            "--out", run_directory, "--quiet", *options,
        )  # fmt: skip
        training_s = time.monotonic() - start_s
        evaluation = run_edgenas("caption", "evaluate", run_directory, "--json", "--quiet")
        return {"seconds": training_s, **json.loads(evaluation)}

    return load_or_compute(run_directory, run_commands)


def write_blank_dataset(run_directory, output_directory):
    """Write the run's captions and splits with uniform gray images, and return the CSV's path."""
    dataset = json.loads((run_directory / "dataset.json").read_text())
    output_directory.mkdir(exist_ok=True)
    captions_path = output_directory / "captions.csv"
    with captions_path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["image", "split", "caption"])
        for split in ("train", "val", "test"):
            for path in dataset[split]["paths"]:
                (output_directory / path).parent.mkdir(parents=True, exist_ok=True)
                Image.new("RGB", (32, 32), "gray").save(output_directory / path)
                writer.writerows([path, split, caption] for caption in dataset["captions"][path])
    return captions_path


def compute_bleu4(rows, indices):
    captions = [rows[index][_DECODING] for index in indices]
    return compute_corpus_bleu(captions, [rows[index]["references"] for index in indices])[-1]


def compute_gain_interval(result, blank_result):
    """Return the 95% interval of the BLEU-4 gain over blank images, by a paired bootstrap."""
    rows, blank_rows = result["captions"], blank_result["captions"]
    assert [row["references"] for row in rows] == [row["references"] for row in blank_rows]
    samples = np.random.default_rng(0).integers(
        len(rows), size=(_BOOTSTRAP_SAMPLE_COUNT, len(rows))
    )
    gains = [compute_bleu4(rows, sample) - compute_bleu4(blank_rows, sample) for sample in samples]
    return np.percentile(gains, [2.5, 97.5]).tolist()


def export_run(run_directory):
    """Export the run, and return the bundle's report."""
    run_edgenas("export", run_directory, "--quiet")
    return json.loads((run_directory / "bundle/report.json").read_text())


def print_result(run_directory, result, blank_result):
    name = run_directory.name
    report = load_or_compute(
        run_directory.with_name(f"{name}-export"), partial(export_run, run_directory)
    )
    min_gain, max_gain = load_or_compute(
        run_directory.with_name(f"{name}-gain"),
        partial(compute_gain_interval, result, blank_result),
    )
    bleu_text = " | ".join(
        " ".join(f"{score:4.1f}" for score in scores) for scores in result["bleu"].values()
    )
    graphs_ms = " + ".join(
        f"{graph['latency_ms']['p50']:.2f}" for graph in report["graphs"].values()
    )
    print(
        f"{name:18} {bleu_text}  gain {min_gain:+.1f} to {max_gain:+.1f}  "
        f"{result['seconds']:.0f} s  "
        f"{report['latency_ms']['p50']:.1f} ms ({graphs_ms} x {report['steps']:.1f})  "
        f"{report['pytorch_check']['same_captions']} of {report['test_images']} match PyTorch  "
        f"{report['network']}",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("captions", type=Path)
    parser.add_argument("cifar10", type=Path)
    parser.add_argument("photos", type=Path, help="class directories, for the pretrained search")
    parser.add_argument("work_directory", type=Path)
    arguments = parser.parse_args()
    work_directory = arguments.work_directory
    search_options = {
        "pretrained": [
            "--data", arguments.photos, "--space", "timm", "--latency-budget", 3, "--time", "8m",
        ],
        "ecopronas": ["--data", arguments.cifar10, "--algorithm", "ecopronas", "--time", "16m"],
        "pdarts": ["--data", arguments.cifar10, "--algorithm", "pdarts", "--time", "16m"],
    }  # fmt: skip
    for name, options in search_options.items():
        run_directory = work_directory / name
        if not run_directory.exists():
            run_edgenas("search", "--profile", "cpu", "--out", run_directory, "--quiet", *options)
    encoders = {f"{name}-frozen": [work_directory / name] for name in search_options}
    encoders["pretrained-tuned"] = [work_directory / "pretrained", "--fine-tune"]
    encoders["mobilenetv3-large"] = ["timm:mobilenetv3_large_100"]
    results = {
        name: train_and_evaluate(work_directory / name, encoder, arguments.captions, *options)
        for name, (encoder, *options) in encoders.items()
    }
    blank_captions_path = write_blank_dataset(
        work_directory / "pretrained-frozen", work_directory / "grey"
    )
    results["blanked"] = train_and_evaluate(
        work_directory / "blanked", work_directory / "pretrained", blank_captions_path
    )
    for name, result in results.items():
        print_result(work_directory / name, result, results["blanked"])


if __name__ == "__main__":
    main()
