"""A localizer's head, head space and export graph."""

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from edgenas.spaces.requirements import select_feature_maps
from edgenas.spaces.workload import ConvShape, WorkCounter
from edgenas.tasks.network_task import NetworkTask
from edgenas.tasks.task import BundleAssets
from tests.support.head_space import PyramidHeadSpace
from tests.support.localization.predictor import OUTPUT_NAMES
from tests.support.localization.spec import STRIDES
from tests.support.localization.training import LocalizationModule

_OUTPUT_CHANNELS = 1, 4


class LocalizationTask(NetworkTask):
    output_names = OUTPUT_NAMES

    def build_head(self, channels, config):
        return LocalizationHead(channels, config)

    def create_head_space(self, width_multiple):
        return LocalizationHeadSpace(STRIDES, width_multiple)

    def create_training_module(self, model, setup):
        return LocalizationModule(model, setup)

    def create_bundle_assets(self, model, classes, precision, max_batch):
        return BundleAssets({"stride": STRIDES[0]}, {})


class LocalizationHeadSpace(PyramidHeadSpace):
    """Adds the transposed convolution and the prediction convolutions to the pyramid's workload."""

    def estimate_workload(self, config, backbone_spec):
        work, width = WorkCounter(self._width_multiple), config["width"]
        fine, coarse = select_feature_maps(backbone_spec.list_feature_maps(), STRIDES)
        # The transposed convolution does the work of four projections, and the pyramid has one.
        work.add_conv(ConvShape(coarse.channels, 3 * width, 1, 1, 0, 1), coarse.size)
        for channels in _OUTPUT_CHANNELS:
            work.add_conv(ConvShape(width, channels, 1, 1, 0, 1), fine.size)
        pyramid_workload = super().estimate_workload(config, backbone_spec)
        return np.add(pyramid_workload, work.get_head_workload()).tolist()


class LocalizationHead(nn.Module):
    """Merges two feature maps, and predicts a score and a box for each cell of the finer one."""

    def __init__(self, channels, config):
        super().__init__()
        width = config["width"]
        self.fine = _build_conv_block(channels[0], width)
        self.coarse = _build_conv_block(channels[1], width, nn.ConvTranspose2d, stride=2)
        input_widths = [2 * width] + [width] * (config["depth"] - 1)
        self.mixing = nn.Sequential(*(_build_conv_block(count, width) for count in input_widths))
        self.heatmap, self.offsets = (nn.Conv2d(width, count, 1) for count in _OUTPUT_CHANNELS)

    def forward(self, fine, coarse):
        # Where the fine map has an odd side, the transposed convolution's output is one larger.
        upsampled = functional.interpolate(self.coarse(coarse), fine.shape[2:])
        merged = self.mixing(torch.cat([self.fine(fine), upsampled], 1))
        return self.heatmap(merged), self.offsets(merged)


def _build_conv_block(channels_in, channels_out, conv_type=nn.Conv2d, stride=1):
    conv = conv_type(channels_in, channels_out, kernel_size=stride, stride=stride, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(channels_out), nn.ReLU())
