import numpy as np
import pytest
from PIL import Image

from edgenas.runner.cli import predict_files, print_predictions
from edgenas.runner.errors import EdgenasError
from edgenas.runner.predictors import load_predictor
from tests.support.bundles import COLORS, create_solid_frame, write_classifier_bundle


def test_predict_files_preserves_order_around_an_unreadable_file(tmp_path):
    predictor = load_predictor(write_classifier_bundle(tmp_path))
    predictor.group_size = 4
    for color in COLORS:
        Image.fromarray(create_solid_frame(color)).save(tmp_path / f"{color}.png")
    (tmp_path / "truncated.png").write_bytes(b"\x89PNG")
    labels = np.random.default_rng(0).choice(COLORS, 2 * predictor.group_size + 3).tolist()
    paths = [str(tmp_path / f"{label}.png") for label in labels]
    all_paths, predicted = [*paths[:5], str(tmp_path / "truncated.png"), *paths[5:]], []
    with pytest.raises(EdgenasError, match=r"1 image\(s\) cannot be read: .*truncated\.png"):
        for path, result in predict_files(predictor, all_paths):
            predicted.append((path, result.label))
    assert predicted == list(zip(paths, labels, strict=True))


def test_print_predictions_formats_text_floats_and_nested_fields(capsys):
    print_predictions([{"path": "a\n.png", "score": 0.5, "items": [{"id": 1}]}], as_json=False)
    assert capsys.readouterr().out == 'a\\n.png\t0.5000\t[{"id": 1}]\n'
