import numpy as np
import pytest

from edgenas import EdgenasError
from edgenas.data.targets import Targets
from edgenas.tasks.captioning.spec import CaptioningSpec
from tests.support.captioners import CAPTIONING_SPEC


def test_from_targets_derives_lengths_from_the_captions():
    targets = Targets(np.zeros(2, int), [["a b", "a b c d"], ["a b c d", "a b"]])
    spec = CaptioningSpec.from_targets([], targets, {"fine_tune": True, "decoder_size": None})
    assert (spec.max_words, spec.captions_per_image, spec.estimate_decoder_calls()) == (5, 2, 4)
    assert (spec.decoder_size, spec.fine_tune) == (128, True)
    assert CaptioningSpec.from_targets([], targets, {"decoder_size": 8}).decoder_size == 8


def test_spec_without_a_mean_length_estimates_decoder_calls_from_the_maximum():
    stored = CAPTIONING_SPEC.model_dump(exclude={"name", "mean_words"}) | {"most_words": 23}
    assert CaptioningSpec.model_validate(stored).estimate_decoder_calls() == 12


def test_configure_export_validates_the_beam_and_does_not_store_it():
    spec = CAPTIONING_SPEC.configure_export("fp16", 1, beam=5)
    assert (CAPTIONING_SPEC.beam, spec.beam) == (3, 5) and "beam" not in spec.model_dump()
    with pytest.raises(EdgenasError, match="--beam"):
        CAPTIONING_SPEC.configure_export("fp32", 1, beam=0)
    with pytest.raises(EdgenasError, match="int8"):
        CAPTIONING_SPEC.configure_export("int8", 1)


@pytest.mark.parametrize(
    ("train_count", "batch_size", "max_batch_size", "expected"),
    [
        (8, None, 256, (300, 8)),
        (100, None, 256, (48, 16)),
        (20_000, None, 256, (10, 32)),
        (100_000, None, 256, (10, 64)),
        (100_000, None, 48, (10, 48)),
        (1000, 100, 48, (30, 100)),
    ],
)
def test_fixed_schedule_has_at_least_10_epochs_and_300_steps(
    train_count, batch_size, max_batch_size, expected
):
    assert CAPTIONING_SPEC.get_fixed_schedule(train_count, batch_size, max_batch_size) == expected


@pytest.mark.parametrize(
    ("image_count", "split", "message"),
    [(9, "train", "has 9 image.*minimum of 10"), (10, "test", "no images in the split train")],
)
def test_list_images_rejects_captions_that_cannot_be_split(tmp_path, image_count, split, message):
    rows = ["image,caption,split"]
    for index in range(image_count):
        (tmp_path / f"{index}.png").touch()
        rows.append(f"{index}.png,a dog,{split}")
    (tmp_path / "captions.csv").write_text("\n".join(rows))
    with pytest.raises(EdgenasError, match=message):
        CaptioningSpec.list_images(str(tmp_path), {"captions": str(tmp_path / "captions.csv")})
