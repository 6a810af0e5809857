"""The commands that accept DARTS genotype text."""

import pytest

import edgenas
from edgenas import EdgenasError
from tests.support.spaces import DARTS_V2_PATH


@pytest.mark.slow
def test_measure_train_and_export_accept_genotype_text(color_dataset, tmp_path):
    sizes = {"cells": 3, "channels": 4, "image_size": "9x12", "profile": "cpu"}
    run = edgenas.train(
        DARTS_V2_PATH, data=color_dataset, epochs=5, out=tmp_path / "run", quiet=True, **sizes
    )
    report = edgenas.export(run, precision="int8", quiet=True).report
    assert report["test_accuracy"] > 0.9 and report["input_shape"] == [1, 3, 9, 12]
    measurement = edgenas.measure(run.path / "genotype.txt", classes=3, **sizes)
    assert (measurement["params"], measurement["macs"]) == (report["params"], report["macs"])
    with pytest.raises(EdgenasError, match="--cells applies to training a genotype file"):
        edgenas.train(run, cells=4)
