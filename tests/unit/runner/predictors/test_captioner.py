import pytest

from edgenas.runner.errors import EdgenasError
from edgenas.runner.predictors.captioner import Captioner
from tests.support.bundles import create_solid_frame, write_captioner_bundle


@pytest.mark.parametrize("beam", [None, 1])
def test_caption_returns_words_and_attention_maps(tmp_path, beam):
    captioner = Captioner(write_captioner_bundle(tmp_path), beam=beam)
    caption = captioner.caption(create_solid_frame("blue"))
    assert (caption.text, caption.attention.shape) == ("blue", (1, 1, 3))
    assert 0.9 < caption.score < 1


@pytest.mark.parametrize(("beam", "message"), [(3, "export --beam 3"), (0, "from 1 .* not 0")])
def test_captioner_rejects_an_unsupported_beam_width(tmp_path, beam, message):
    with pytest.raises(EdgenasError, match=message):
        Captioner(write_captioner_bundle(tmp_path), beam=beam)
