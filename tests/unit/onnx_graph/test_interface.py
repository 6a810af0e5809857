import numpy as np
import pytest
from torch import nn

from edgenas import EdgenasError
from edgenas.onnx_graph.interface import apply_interface
from tests.support.onnx_graphs import convert_operation, run_onnx

SHAPE = (1, 4, 6, 5)


@pytest.mark.parametrize(
    "operation", [nn.Upsample(size=(12, 10)), lambda x: x.view(-1, 120), lambda x: x.flatten(1, 2)]
)
def test_apply_interface_makes_the_batch_size_variable(operation):
    model = apply_interface(convert_operation(operation, SHAPE), softmax=True, max_batch=4)
    (probabilities,) = run_onnx(model, {"x": np.ones((3, *SHAPE[1:]), np.float32)})
    assert len(probabilities) == 3
    np.testing.assert_allclose(probabilities.sum(axis=1), 1, rtol=1e-5)


@pytest.mark.parametrize("operation", [nn.Upsample(size=(11, 9)), lambda x: x.view(1, -1)])
def test_apply_interface_rejects_a_node_with_a_fixed_batch_size(operation):
    model = convert_operation(operation, SHAPE)
    apply_interface(model, softmax=False, max_batch=1)
    with pytest.raises(EdgenasError, match="has the fixed output shape"):
        apply_interface(model, softmax=False, max_batch=4)
