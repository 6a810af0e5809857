"""Searches and exports on each kind of data source."""

import shutil

import numpy as np
import pytest
from PIL import Image
from scipy.special import softmax

import edgenas
from edgenas import EdgenasError
from edgenas.data.cache import ImageCache
from edgenas.runner.predictors.classifier import Classifier
from tests.support.crashes import match_event, simulate_crash
from tests.support.datasets import (
    create_exif,
    load_class_dataset,
    write_class_images,
    write_imagenet32,
)
from tests.support.memory import create_host_guard
from tests.support.runs import QUICK_SEARCH, read_events

MINIMAL_SEARCH = QUICK_SEARCH | {"evaluations": 1, "final_epochs": 0}

pytestmark = pytest.mark.slow


def test_bundle_preprocessing_matches_training_pixels(finished_run, tmp_path):
    bundle = edgenas.export(shutil.copytree(finished_run.path, tmp_path / "run"), quiet=True)
    classifier, size = Classifier(bundle.path), tuple(bundle.report["input_shape"][2:])
    rng = np.random.default_rng(0)
    for index, mode in enumerate(["L", "P", "RGBA", "CMYK", "I;16", "RGB"] * 2):
        width, height = rng.integers(8, 300, 2).tolist()
        image = Image.frombytes(mode, (width, height), rng.bytes(4 * width * height))
        (directory := tmp_path / "data" / "ab"[index % 2]).mkdir(parents=True, exist_ok=True)
        suffix = "jpg" if mode in ("CMYK", "RGB") else "png"
        image.save(directory / f"{index}.{suffix}", exif=create_exif(6))
    dataset = load_class_dataset(tmp_path / "data")
    examples = ImageCache(dataset, [size], create_host_guard()).get_train_examples(size)
    logits = classifier.compute_check_outputs(examples.pixels[examples.rows])
    expected = softmax(logits, axis=1).max(axis=1)
    paths = [tmp_path / "data" / path for path in dataset.train.paths]
    scores = [prediction["score"] for prediction in edgenas.predict(bundle.path, *paths)]
    assert scores == pytest.approx(expected, abs=1e-6)


def test_search_reports_overlap_and_keeps_user_splits(tmp_path, capsys):
    write_class_images(tmp_path / "data/train", 20)
    write_class_images(tmp_path / "data/test", 4, seed=1)
    shutil.copy(tmp_path / "data/train/red/3.png", tmp_path / "data/test/red/again.png")
    shutil.copy(tmp_path / "data/train/red/4.png", tmp_path / "data/train/blue/wrong.png")
    shutil.rmtree(tmp_path / "data/test/green")
    run = edgenas.search(data=tmp_path / "data", out=tmp_path / "run", **MINIMAL_SEARCH)
    warnings = capsys.readouterr().err
    assert "'test/red/again.png' in 'train/red/3.png'" in warnings
    assert "two labels, such as 'train/blue/wrong.png' and 'train/red/4.png'" in warnings
    assert "1 class(es) have no test images" in warnings
    assert read_events(run, "start")[0]["overlap"] == {"test": 1}
    bundle = edgenas.export(run.path, quiet=True)
    assert bundle.report["test_images"] == 9
    assert "1 test image with a near-duplicate" in (bundle.path / "report.md").read_text()


def test_resume_on_label_table_rejects_changed_labels_and_accepts_moved_data(tmp_path):
    root = write_class_images(tmp_path / "data", 12)
    rows = "".join(f"{path.relative_to(root)},{path.parent.name}\n" for path in root.glob("*/*"))
    (root / "labels.csv").write_text(rows)
    with simulate_crash(match_event("candidate", id=0)):
        edgenas.search(data=root / "labels.csv", out=tmp_path / "run", **MINIMAL_SEARCH)
    (root / "labels.csv").write_text(rows.replace(",red", ",blue", 1))
    with pytest.raises(EdgenasError, match="1 have another label"):
        edgenas.search(resume=tmp_path / "run", quiet=True)
    (root / "labels.csv").write_text(rows)
    moved_table = shutil.move(root, tmp_path / "moved") / "labels.csv"
    run = edgenas.search(resume=tmp_path / "run", data=moved_table, quiet=True)
    report = edgenas.export(run, data=moved_table, quiet=True).report
    assert report["classes"] == ["blue", "green", "red"]


def test_search_and_export_on_imagenet32(tmp_path):
    data = write_imagenet32(tmp_path / "data")
    run = edgenas.search(data=data, out=tmp_path / "run", **MINIMAL_SEARCH)
    report = edgenas.export(run.path, quiet=True).report
    assert (report["classes"], report["test_images"]) == (["0001", "0002", "1000"], 12)
