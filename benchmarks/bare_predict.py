"""A minimal baseline that classifies a directory of JPEGs with Pillow and ONNX Runtime.

Usage: python benchmarks/bare_predict.py BUNDLE IMAGE_DIRECTORY
"""

import sys
from pathlib import Path

import numpy as np
from outside import open_bare_session
from PIL import Image


def predict(bundle, image_directory):
    """Return the class index of each JPEG under `image_directory`."""
    session, class_indices = open_bare_session(Path(bundle) / "model.onnx"), []
    height, width = session.get_inputs()[0].shape[2:]
    for path in Path(image_directory).rglob("*.jpg"):
        image = Image.open(path).convert("RGB").resize((width, height), Image.Resampling.BILINEAR)
        pixels = np.asarray(image, np.float32).transpose(2, 0, 1)[None] / 255
        class_indices.append(session.run(None, {"input": pixels})[0].argmax())
    return class_indices


if __name__ == "__main__":
    print(*predict(*sys.argv[1:]))
