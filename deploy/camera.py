"""Classify a camera's frames with a bundle. Needs OpenCV, which JetPack includes, but not edgenas.

Usage: python3 camera.py BUNDLE [SOURCE] [--runtime tensorrt|onnxruntime]

SOURCE is a USB camera's index (0 by default), `csi`, a video file or a stream's URL.
"""

import argparse
import sys
import time
from pathlib import Path

# The sink keeps only the newest frame, so a slow loop skips frames instead of falling behind.
CSI_PIPELINE = (
    "nvarguscamerasrc ! video/x-raw(memory:NVMM),width=1280,height=720,framerate=30/1 "
    "! nvvidconv ! video/x-raw,format=BGRx ! videoconvert ! video/x-raw,format=BGR "
    "! appsink drop=true max-buffers=1"
)


def open_camera(source):
    """Return a cv2.VideoCapture for the SOURCE argument."""
    try:
        import cv2
    except ImportError as error:
        sys.exit(f"Error: this needs OpenCV ({error}).")
    if source == "csi":
        return cv2.VideoCapture(CSI_PIPELINE, cv2.CAP_GSTREAMER)
    return cv2.VideoCapture(int(source) if source.isdigit() else source)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle")
    parser.add_argument("source", nargs="?", default="0")
    parser.add_argument("--runtime", choices=("tensorrt", "onnxruntime"))
    arguments = parser.parse_args()
    if not Path(arguments.bundle, "edgenas_runner").is_dir():
        sys.exit(f"Error: {arguments.bundle} is not a bundle. `edgenas export` writes one.")
    sys.path.insert(0, arguments.bundle)
    from edgenas_runner import Classifier, EdgenasError

    try:
        classifier = Classifier(arguments.bundle, arguments.runtime)
    except EdgenasError as error:
        sys.exit(f"Error: {error}")
    camera = open_camera(arguments.source)
    frame = camera.read()[1]
    if frame is None:
        sys.exit(f"Error: no frame came from the camera or video {arguments.source!r}.")
    print(f"Running in {classifier.runtime}.", file=sys.stderr)
    try:
        while frame is not None:
            start_time = time.perf_counter()
            label, score = classifier.classify(frame, bgr=True)
            print(f"{label}\t{score:.2f}\t{1000 * (time.perf_counter() - start_time):.1f} ms")
            frame = camera.read()[1]
    except KeyboardInterrupt:
        pass
    finally:
        camera.release()


if __name__ == "__main__":
    main()
