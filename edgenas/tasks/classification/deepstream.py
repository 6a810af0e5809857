"""The configuration and label files for DeepStream's nvinfer element."""

from edgenas.core.records import Precision

CONFIG_NAME, LABELS_NAME = "nvinfer.txt", "nvinfer_labels.txt"
_NETWORK_MODES = {"fp32": 0, "int8": 1, "fp16": 2}

_CONFIG_TEMPLATE = """\
# Paths are relative to this file.
[property]
onnx-file=model.onnx
model-engine-file=model.engine
labelfile-path={labels}
gie-unique-id=1
# A classifier
network-type=1
classifier-threshold=0
# 1 classifies whole frames. For a detector's objects, use 2, with another gie-unique-id.
process-mode=1
batch-size={max_batch}
network-mode={network_mode}
# RGB in 0..1, stretched with bilinear scaling
model-color-format=0
net-scale-factor={scale!r}
maintain-aspect-ratio=0
scaling-filter=1
"""


def create_nvinfer_files(
    classes: list[str], precision: Precision, max_batch: int
) -> dict[str, bytes]:
    """Return the files by name. The model must output probabilities, for nvinfer's threshold."""
    config = _CONFIG_TEMPLATE.format(
        labels=LABELS_NAME,
        max_batch=max_batch,
        network_mode=_NETWORK_MODES[precision],
        scale=1 / 255,
    )
    # nvinfer reads a classifier's labels from one line, and cannot escape the ; separator.
    labels = ";".join(name.replace(";", ",") for name in classes) + "\n"
    return {CONFIG_NAME: config.encode(), LABELS_NAME: labels.encode()}
