import os

import pytest
import torch

from edgenas import EdgenasError
from edgenas.spaces.pretrained.backbones import load_backbone
from tests.support.networks import save_random_backbone


class MaliciousPickle:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_load_backbone_validates_a_weights_file_and_executes_no_code(tmp_path):
    model, _ = save_random_backbone("test_resnet", tmp_path)
    file = tmp_path / "weights.pth"
    torch.save({"state_dict": {f"module.{k}": v for k, v in model.state_dict().items()}}, file)
    stem = next(load_backbone(f"test_resnet={file}").features.parameters())
    assert torch.equal(stem, next(model.parameters()))
    with pytest.raises(EdgenasError, match="does not contain the weights of resnet18"):
        load_backbone(f"resnet18={file}")
    torch.save({"x": MaliciousPickle(tmp_path / "ran")}, file)
    with pytest.raises(EdgenasError, match="plain tensors"):
        load_backbone(f"test_resnet={file}")
    assert not (tmp_path / "ran").exists()
