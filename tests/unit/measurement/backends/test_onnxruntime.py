import numpy as np
import pytest

from edgenas.core.progress import ProgressReporter
from edgenas.device.detection import Machine
from edgenas.device.profiles import load_profile
from edgenas.measurement.factory import create_backend
from edgenas.runner.predictors import load_predictor
from tests.support.bundles import COLORS, create_solid_frame, write_captioner_bundle


@pytest.mark.slow
def test_time_predictions_reloads_the_predictor(tmp_path):
    bundle, predictors = write_captioner_bundle(tmp_path), []
    backend = create_backend(load_profile("cpu").latency, Machine("CPU"), ProgressReporter())

    def load():
        predictors.append(load_predictor(bundle))
        return predictors[-1]

    pixels = np.stack([create_solid_frame(color, (8, 8)) for color in COLORS])
    latency = backend.time_predictions(load, pixels, reference_ms=1.0)
    assert 0 < latency.p50 <= latency.p99 and len(predictors) > 1
