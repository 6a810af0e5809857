import re

import pytest
import torch
from torch import nn
from torch.nn import functional

from edgenas.onnx_graph.converters import ConversionError
from edgenas.spaces.base import OffsetConv2d, StridedPointwise
from edgenas.spaces.darts.ops import AveragePool
from edgenas.spaces.depthwise import Depthwise
from tests.support.onnx_graphs import FunctionModule, assert_matches_torch, convert_operation


def create_batch_norm(**options):
    norm = nn.BatchNorm2d(4, **options)
    for tensor in norm.state_dict().values():
        if tensor.ndim == 1:
            tensor.uniform_(0.5, 1.5, generator=torch.Generator().manual_seed(0))
    return norm


def create_interpolation(**options):
    return lambda x: functional.interpolate(x, **options)


SUPPORTED_LAYERS = {
    "conv": nn.Conv2d(4, 6, (3, 1), (2, 1), (2, 0), dilation=(2, 1), groups=2),
    "conv_same": nn.Conv2d(4, 6, (3, 5), padding="same", dilation=(2, 1)),
    "conv_valid": nn.Conv2d(4, 6, 3, padding="valid", bias=False),
    "conv_batch_norm": nn.Sequential(nn.Conv2d(4, 4, 1), create_batch_norm(eps=0.1)),
    "conv_plain_batch_norm": nn.Sequential(nn.Conv2d(4, 4, 1), create_batch_norm(affine=False)),
    "functional_conv": FunctionModule(
        lambda x, weight: functional.conv2d(x, weight=weight, padding=1, stride=(2, 1)),
        weight=nn.Parameter(torch.linspace(-1, 1, 72).view(2, 4, 3, 3)),
    ),
    "depthwise": Depthwise(4, 3, 2, 2),
    "strided_pointwise": StridedPointwise(4, 6),
    "offset_conv": OffsetConv2d(4, 6),
    "conv_transpose": nn.ConvTranspose2d(4, 3, 2, 2),
    "conv_transpose_options": nn.ConvTranspose2d(
        4, 6, 3, (2, 3), (1, 0), output_padding=(1, 2), groups=2, bias=False, dilation=(1, 2)
    ),
    "batch_norm": create_batch_norm(momentum=0.3),
    "plain_batch_norm": create_batch_norm(affine=False),
    "linear": nn.Sequential(nn.AdaptiveAvgPool2d((1, 1)), nn.Flatten(), nn.Linear(4, 3, False)),
    "identity": nn.Sequential(nn.Identity(), nn.Dropout(inplace=True), nn.Dropout2d()),
    "relu": nn.ReLU(inplace=True),
    "functional_relu": lambda x: functional.relu(x, inplace=True),
    "relu6": FunctionModule(lambda x, layer: layer(x * 6), layer=nn.ReLU6()),
    "sigmoid": nn.Sigmoid(),
    "tanh": nn.Tanh(),
    "hard_sigmoid": nn.Hardsigmoid(),
    "hard_swish": nn.Hardswish(),
    "silu": nn.SiLU(),
    "softmax": nn.Softmax(dim=1),
    "softmax_forms": lambda x: (x.softmax(dim=2), torch.softmax(x, -1), functional.softmax(x, 1)),
    "log_softmax": lambda x: (x.log_softmax(1), functional.log_softmax(x, dim=-1)),
    "max_pool": nn.MaxPool2d((3, 2), (2, 1), (1, 0), dilation=(1, 1)),
    "max_pool_ceil": nn.MaxPool2d(2, ceil_mode=True),
    "average_pool": nn.AvgPool2d(3, 2, 1),
    "average_pool_ceil": nn.AvgPool2d(2, ceil_mode=True, count_include_pad=False),
    "darts_average_pool": AveragePool(2),
    "upsample_nearest": nn.Upsample(scale_factor=2),
    "upsample_bilinear": nn.Upsample(scale_factor=(2, 3), mode="bilinear"),
    "upsample_size": nn.Upsample(size=(11, 9), mode="bilinear", align_corners=True),
    "nearest_multiple": create_interpolation(size=(18, 10)),
    "nearest_odd_size": create_interpolation(size=(11, 9)),
    "nearest_down": create_interpolation(scale_factor=(0.5, 1.0)),
    "nearest_recomputed": create_interpolation(scale_factor=1.5, recompute_scale_factor=True),
    "bilinear_corners": create_interpolation(scale_factor=2, mode="bilinear", align_corners=True),
    "bilinear_down": create_interpolation(size=(4, 1), mode="bilinear"),
}
UNSUPPORTED_LAYERS = {
    "padding_mode='reflect'": nn.Conv2d(4, 4, 3, padding=1, padding_mode="reflect"),
    "dilation=2": nn.MaxPool2d(2, dilation=2),
    "dilation=(1, 2)": nn.MaxPool2d(2, dilation=(1, 2)),
    "return_indices=True": nn.MaxPool2d(2, return_indices=True),
    "ceil_mode=True": nn.MaxPool2d(2, padding=1, ceil_mode=True),
    "divisor_override=3": nn.AvgPool2d(2, divisor_override=3),
    "count_include_pad=True": nn.AvgPool2d(2, ceil_mode=True),
    "output_size=2": nn.AdaptiveAvgPool2d(2),
    "track_running_stats=False": nn.BatchNorm2d(4, track_running_stats=False),
    "max_norm=1.0": nn.Embedding(4, 4, max_norm=1.0),
    "dim=None": nn.Softmax(),
    "mode='bicubic'": nn.Upsample(scale_factor=2, mode="bicubic"),
    "mode='nearest-exact'": nn.Upsample(scale_factor=2, mode="nearest-exact"),
    "scale_factor=1.5": nn.Upsample(scale_factor=1.5),
    "output_size=[13, 11]": FunctionModule(
        lambda x, layer: layer(x, output_size=[13, 11]), layer=nn.ConvTranspose2d(4, 4, 2, 2)
    ),
}
UNSUPPORTED_FUNCTIONS = {
    "antialias=True": create_interpolation(size=3, mode="bilinear", antialias=True),
    "dtype=torch.float64": lambda x: x.softmax(1, dtype=torch.float64),
    "weight='x'": lambda x: functional.conv2d(x, x),
}


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("name", SUPPORTED_LAYERS)
def test_layer_matches_torch(name, precision):
    assert_matches_torch(SUPPORTED_LAYERS[name], precision)


@pytest.mark.parametrize("argument", UNSUPPORTED_LAYERS)
def test_unsupported_attribute_error_names_node_and_value(argument):
    with pytest.raises(ConversionError, match=rf"node 'layer' .*: {re.escape(argument)} is not"):
        convert_operation(UNSUPPORTED_LAYERS[argument])


@pytest.mark.parametrize("argument", UNSUPPORTED_FUNCTIONS)
def test_unsupported_argument_error_names_value(argument):
    with pytest.raises(ConversionError, match=re.escape(argument)):
        convert_operation(UNSUPPORTED_FUNCTIONS[argument])


def test_conv_fuses_batch_norm_only_if_it_is_the_sole_user():
    def return_both(x, conv, norm):
        return (y := conv(x)), norm(y)

    branched = FunctionModule(return_both, conv=nn.Conv2d(4, 4, 1), norm=create_batch_norm())
    models = map(assert_matches_torch, (SUPPORTED_LAYERS["conv_batch_norm"], branched))
    op_types = [[node.op_type for node in model.graph.node] for model in models]
    assert op_types == [["Conv"], ["Conv", "BatchNormalization"]]


def test_fused_batch_norm_is_validated():
    hooked = nn.BatchNorm2d(4)
    hooked.register_forward_hook(lambda module, inputs, output: 2 * output)
    for norm in (hooked, nn.BatchNorm2d(4, track_running_stats=False)):
        with pytest.raises(ConversionError, match=r"node 'layer\.1'"):
            convert_operation(nn.Sequential(nn.Conv2d(4, 4, 1), norm))


def test_nearest_interpolation_is_exact_or_rejected_for_every_size():
    rejected_count = 0
    for input_size in (6, 14, 26):
        for output_size in range(2, 50, 4):
            try:
                operation = create_interpolation(size=(output_size, 2))
                assert_matches_torch(operation, shape=(1, 1, input_size, 2))
            except ConversionError as error:
                assert f"size=({output_size}, 2)" in str(error)
                rejected_count += 1
    assert 0 < rejected_count < 6


def test_interpolation_rejects_non_image_input():
    with pytest.raises(ConversionError, match=r"shape \[2, 4, 6\]"):
        convert_operation(nn.Upsample(scale_factor=2), shape=(2, 4, 6))
