import numpy as np
import pytest

from edgenas.data.targets import Targets
from edgenas.runner.predictors.captioner import Caption
from edgenas.tasks.captioning.bleu import compute_corpus_bleu
from edgenas.tasks.captioning.evaluator import CaptioningEvaluator


def create_evaluator(image_count, wrong_count):
    references = [[f"a dog runs on {index}"] for index in range(image_count)]
    evaluator = CaptioningEvaluator(Targets(np.zeros(image_count, int), references))
    captions = ["no no no no no"] * wrong_count + [group[0] for group in references[wrong_count:]]
    evaluator.add_captions(np.arange(image_count), captions)
    return evaluator


def test_evaluator_scores_only_the_updated_images():
    references = [["a dog 's ball is red"], ["unreadable"], ["a b c d", "the cat sits on a mat"]]
    captions = ["a dog 's ball is blue", "the cat sits on grass"]
    evaluator = CaptioningEvaluator(Targets(np.zeros(3, int), references))
    for index, caption in zip((0, 2), captions, strict=True):
        evaluator.update(np.array([index]), [Caption(caption.split(), 1.0, np.empty(0))])
    assert (evaluator.indices, evaluator.captions) == ([0, 2], captions)
    assert evaluator.references == references[::2]
    bleu = compute_corpus_bleu(captions, references[::2])
    examples = [[captions[0], references[0][0]], [captions[1], "a b c d"]]
    assert evaluator.get_details() == {"bleu": bleu, "examples": examples}
    score = evaluator.compute_score(loss=2.0, epochs=1)
    assert (score.error, score.ranking_key, score.images) == (1 - bleu[3] / 100, score.error, 2)


def test_compute_score_has_the_standard_error_of_the_correct_fraction():
    """Each caption is entirely right or entirely wrong, so BLEU is a binomial proportion."""
    score = create_evaluator(400, 100).compute_score(0, 1)
    assert score.error == pytest.approx(0.25)
    assert score.standard_error == pytest.approx((0.25 * 0.75 / 400) ** 0.5, rel=0.1)
    assert create_evaluator(400, 400).compute_score(0, 1).standard_error > 0


@pytest.mark.parametrize(
    ("image_count", "wrong_count", "is_regression"),
    [(5, 1, False), (5, 2, True), (100, 11, False), (100, 12, True)],
)
def test_find_regression_allows_a_tenth_of_the_captions_and_one_more_to_change(
    image_count, wrong_count, is_regression
):
    baseline, evaluator = (
        create_evaluator(image_count, 0),
        create_evaluator(image_count, wrong_count),
    )
    assert (evaluator.find_regression(baseline) is not None) == is_regression
    assert baseline.find_regression(evaluator) is None


def test_find_regression_names_the_values_and_limits():
    assert create_evaluator(100, 20).find_regression(create_evaluator(100, 0)) == (
        "BLEU-4 from 100.0 to 80.0 on 100 images (drop 20.0 points, limit 1.0; 80 captions are "
        "unchanged, threshold 89)"
    )
