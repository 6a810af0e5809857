"""A small head space, with the module that its configs describe, for tests of `CompositeSpace`."""

import math

import torch
from torch import nn
from torch.nn import functional

from edgenas.core.records import Gene
from edgenas.spaces.requirements import BackboneRequirements, select_feature_maps
from edgenas.spaces.workload import HEAD_WORK_FAMILIES, ConvShape, WorkCounter

_WIDTHS, _DEPTHS = (8, 16, 32), (1, 2)


class PyramidHeadSpace:
    """Implements `HeadSpace` for `PyramidHead`."""

    genes = (Gene("head.width", len(_WIDTHS), True), Gene("head.depth", len(_DEPTHS), True))
    work_families = HEAD_WORK_FAMILIES

    def __init__(self, strides=(8, 16, 32), width_multiple=8):
        self.requirements = BackboneRequirements(strides, aligned=True)
        self._width_multiple = width_multiple

    def sample_genotype(self, rng):
        return tuple(int(rng.integers(gene.size)) for gene in self.genes)

    def get_smallest_genotype(self):
        return 0, 0

    def get_default_genotype(self):
        return 1, 0

    def get_config(self, genotype):
        strides = list(self.requirements.output_strides)
        return {"strides": strides, "width": _WIDTHS[genotype[0]], "depth": _DEPTHS[genotype[1]]}

    def compute_descriptors(self, genotype):
        return math.log(_WIDTHS[genotype[0]]), _DEPTHS[genotype[1]]

    def estimate_workload(self, config, backbone_spec):
        feature_maps = select_feature_maps(backbone_spec.list_feature_maps(), config["strides"])
        work, width, size = WorkCounter(self._width_multiple), config["width"], feature_maps[0].size
        for feature_map in feature_maps:
            work.add_conv(ConvShape(feature_map.channels, width, 1, 1, 0, 1), feature_map.size)
        for _ in feature_maps[1:]:
            work.add_pass("resize", width, size)
        channels = width * len(feature_maps)
        work.add_pass("concat", channels, size)
        for _ in range(config["depth"]):
            work.add_conv(ConvShape(channels, width, 1, 1, 0, 1), size)
            channels = width
        return work.get_head_workload()


class PyramidHead(nn.Module):
    """Projects feature maps, resizes them to the first, concatenates them, and mixes channels."""

    def __init__(self, features, config):
        super().__init__()
        width, self._indices = config["width"], features.get_stage_indices(config["strides"])
        self.projections = nn.ModuleList(
            nn.Conv2d(features.channels[index], width, 1) for index in self._indices
        )
        input_widths = [width * len(self._indices)] + [width] * (config["depth"] - 1)
        self.mixing = nn.Sequential(*(nn.Conv2d(channels, width, 1) for channels in input_widths))

    def forward(self, stage_outputs):
        pairs = zip(self.projections, self._indices, strict=True)
        first, *others = (projection(stage_outputs[index]) for projection, index in pairs)
        resized = [functional.interpolate(x, first.shape[2:]) for x in others]
        return self.mixing(torch.cat([first, *resized], 1))
