from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from edgenas.runner.errors import EdgenasError
from edgenas.runner.predictors.classifier import Classifier
from tests.support.bundles import COLORS, create_solid_frame, write_classifier_bundle


def test_classify_returns_the_label_and_its_softmax_probability(tmp_path):
    classifier = Classifier(write_classifier_bundle(tmp_path))
    label, score = classifier.classify(create_solid_frame("red"), bgr=True)
    assert (label, score) == ("blue", pytest.approx(np.e / (np.e + 2)))


def test_classifier_can_be_shared_by_threads(tmp_path):
    classifier, labels = Classifier(write_classifier_bundle(tmp_path)), COLORS * 50
    frames = [create_solid_frame(label, (size, 5)) for size, label in enumerate(labels, 1)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(classifier.classify, frames))
    assert results == classifier.classify_batch(frames)
    assert tuple(result.label for result in results) == labels


def test_classifier_rejects_a_label_count_mismatch(tmp_path):
    (write_classifier_bundle(tmp_path) / "labels.txt").write_text("red\ngreen\n")
    with pytest.raises(EdgenasError, match="names 2 classes, but the model has 3"):
        Classifier(tmp_path)
