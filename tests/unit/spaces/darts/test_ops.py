import pytest
import torch

from edgenas.spaces.darts.ops import FactorizedReduce, build_op


@pytest.mark.parametrize("side", [6, 7])
def test_factorized_reduce_reads_alternate_diagonal_pixels(side):
    reduce, x = FactorizedReduce(1, 2).eval(), torch.rand(1, 1, side, side)
    for conv in (reduce.even, reduce.odd):
        torch.nn.init.ones_(conv.weight)
    even, odd = reduce(x)[0].detach()
    torch.testing.assert_close(even, x[0, 0, ::2, ::2])
    torch.testing.assert_close(odd[:3, :3], x[0, 0, 1::2, 1::2])
    assert not odd[3:].any()


def test_dilated_conv_bfloat16_gradient_ignores_uninitialized_memory():
    op = build_op("dil_conv_3x3", 4, 1)[:2].to(memory_format=torch.channels_last)
    x = torch.randn(32, 32, 32, 4).permute(0, 3, 1, 2)
    exact = torch.nn.functional.conv2d(x.relu(), op[1].weight, None, 1, 2, 2, 4)
    (expected,) = torch.autograd.grad(exact.square().mean(), op[1].weight)
    for _ in range(10):
        for count in (50, 500, 5_000, 50_000):
            torch.full((count,), torch.nan)
        with torch.autocast("cpu", torch.bfloat16):
            loss = op(x.bfloat16()).float().square().mean()
        (actual,) = torch.autograd.grad(loss, op[1].weight)
        torch.testing.assert_close(actual, expected, atol=0.01, rtol=0.05)
