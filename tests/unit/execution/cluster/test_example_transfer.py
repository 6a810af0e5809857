"""Sending examples to a worker."""

from types import SimpleNamespace

import numpy as np
import pytest

from edgenas.data.pixels import Examples
from edgenas.data.targets import Targets
from edgenas.execution.cluster.example_transfer import ReceivedExamples, serialize_examples
from edgenas.execution.cluster.transport.file_transfer import IncomingTransfer, compute_digest

SIZE = 4, 6
PIXELS = np.random.default_rng(0).integers(0, 256, (8, *SIZE, 3), np.uint8)


def create_source(is_annotated):
    """Return an ExampleSource in which rows 0, 3 and 7 belong to neither split."""

    def create_examples(rows):
        labels = np.array(rows) % 3
        if not is_annotated:
            return Examples(PIXELS, np.array(rows), Targets(labels))
        annotations = [{"boxes": [[0, 0.1, row, 2.5]], "text": "café"} for row in rows]
        original_sizes = np.array([[10 + row, 20] for row in rows], np.int32)
        targets = Targets(labels, annotations)
        return Examples(PIXELS, np.array(rows), targets, original_sizes, "letterbox")

    return SimpleNamespace(
        get_train_examples=lambda size: create_examples([5, 1, 2]),
        get_val_examples=lambda size: create_examples([6, 4]),
    )


def transfer_examples(source, directory):
    directory.mkdir(exist_ok=True)
    transfer = IncomingTransfer(directory, compute_digest(serialize_examples(source, SIZE)))
    for chunk in serialize_examples(source, SIZE):
        transfer.write_chunk(chunk)
    transfer.verify_digest()
    return directory


@pytest.mark.parametrize("is_annotated", [False, True])
def test_received_examples_equal_the_sent_examples(tmp_path, is_annotated):
    source, received = create_source(is_annotated), ReceivedExamples()
    received.add_artifact(SIZE, transfer_examples(source, tmp_path))
    for expected, actual in [
        (source.get_train_examples(SIZE), received.get_train_examples(SIZE)),
        (source.get_val_examples(SIZE), received.get_val_examples(SIZE)),
    ]:
        np.testing.assert_array_equal(actual.pixels[actual.rows], PIXELS[expected.rows])
        np.testing.assert_array_equal(actual.labels, expected.labels)
        assert actual.targets.annotations == expected.targets.annotations
        assert actual.resize_mode == expected.resize_mode
        assert actual.get_transforms(slice(None)) == expected.get_transforms(slice(None))


def test_both_splits_share_a_pixel_file_that_has_no_other_images(tmp_path):
    received = ReceivedExamples()
    received.add_artifact(SIZE, transfer_examples(create_source(False), tmp_path))
    pixels = received.get_train_examples(SIZE).pixels
    assert pixels is received.get_val_examples(SIZE).pixels and pixels.shape == (5, *SIZE, 3)


def test_add_artifact_reloads_only_a_different_artifact(tmp_path):
    received, directory = (
        ReceivedExamples(),
        transfer_examples(create_source(False), tmp_path / "a"),
    )
    received.add_artifact(SIZE, directory)
    examples = received.get_train_examples(SIZE)
    received.add_artifact(SIZE, directory)
    assert received.get_train_examples(SIZE) is examples
    received.add_artifact(SIZE, transfer_examples(create_source(True), tmp_path / "b"))
    assert received.get_train_examples(SIZE).targets.annotations
