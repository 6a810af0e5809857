"""The backend's input and output handling, which needs no GPU."""

import torch

from edgenas.measurement.backends.torch_cuda_graph import create_module_inputs, run_module
from tests.support.bundles import parse_graph


def test_run_module_casts_only_floating_point_inputs_and_outputs():
    model = parse_graph("""
        g (int32[2] ids, float[1, 3, 4, 4] images, float[2, 5] state) => (int32[2] output) {
            output = Identity (ids)
        }""")

    def forward(ids, images, state):
        assert ids.tolist() == [0, 0] and state.shape == (2, 5)
        assert images.dtype == state.dtype == torch.float16
        assert images.is_contiguous(memory_format=torch.channels_last)
        return ids, state

    inputs = create_module_inputs(model)
    outputs = run_module(forward, inputs, torch.float16)
    assert [output.dtype for output in outputs] == [torch.int32, torch.float32]
    (output,) = run_module(torch.nn.Identity(), inputs[1:2], torch.float16)
    assert (output.shape, output.dtype) == ((1, 3, 4, 4), torch.float32)
