import numpy as np
import onnx
import pytest
from torch import nn

from edgenas import EdgenasError
from edgenas.onnx_graph.conversion import convert_to_onnx
from edgenas.onnx_graph.loading import load_with_fixed_shapes
from tests.support.memory import create_fake_guard


class Sum(nn.Module):
    def forward(self, first, second):
        return first + second


def test_load_with_fixed_shapes_requires_batch_size_1_except_in_own_multi_input_graphs(tmp_path):
    model = convert_to_onnx(Sum(), dict.fromkeys("ab", np.empty((3, 2), np.float32)), ["y"])
    path = tmp_path / "model.onnx"
    onnx.save(model, path)
    assert load_with_fixed_shapes(path, None, create_fake_guard()).graph.input == model.graph.input
    model.producer_name = "other"
    onnx.save(model, path)
    with pytest.raises(EdgenasError, match="Axis 0 of the input 'a' is fixed at 3"):
        load_with_fixed_shapes(path, None, create_fake_guard())
