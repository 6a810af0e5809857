"""Genotypes, genotype text and checks for the tests of search spaces."""

from pathlib import Path
from typing import get_args

import numpy as np
import onnx
import torch
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode

from edgenas.onnx_graph.analysis import count_macs_by_node
from edgenas.onnx_graph.conversion import convert_image_model
from edgenas.runner.onnxruntime_backend import open_session
from edgenas.spaces.darts.cells import Op
from edgenas.spaces.registry import parse_architecture, read_genotype_file

DARTS_V2_PATH = Path(__file__).parents[2] / "examples/darts_v2.txt"
_OPS_BY_ABBREVIATION = {
    "max": "max_pool_3x3",
    "avg": "avg_pool_3x3",
    "skip": "skip_connect",
    "c7": "conv_7x1_1x7",
    **{f"{op[0]}{op[-1]}": op for op in get_args(Op) if "_conv_" in op},
}


def _format_text(normal, reduce, normal_concat="range(2, 6)", reduce_concat="range(2, 6)"):
    normal, reduce = (
        [(_OPS_BY_ABBREVIATION[edge[:-2]], int(edge[-1])) for edge in cell.split()]
        for cell in (normal, reduce)
    )
    return f"Genotype({normal=}, normal_concat={normal_concat}, {reduce=}, {reduce_concat=!s})"


PDARTS = _format_text(
    "skip:0 d3:1 skip:0 s3:1 s3:1 s3:3 s3:0 d5:4", "avg:0 s5:1 s3:0 d5:2 max:0 d3:1 d3:1 d5:3"
)
NASNET = _format_text(
    "s5:1 s3:0 s5:0 s3:0 avg:1 skip:0 avg:0 avg:0 s3:1 skip:1",
    "s5:1 s7:0 max:1 s7:0 avg:1 s5:0 skip:3 avg:2 s3:2 max:1",
    [2, 3, 4, 5, 6],
    [4, 5, 6],
)
AMOEBANET = _format_text(
    "avg:0 max:1 s3:0 s5:2 s3:0 avg:3 s3:1 skip:1 skip:0 avg:1",
    "avg:0 s3:1 max:0 s7:2 s7:0 avg:1 max:0 max:1 c7:0 s3:5",
    [4, 5, 6],
    [3, 4, 6],
)


def read_genotype_text(directory, text, *sizes, **options):
    """Write `text` to a file in `directory`, and return the result of `read_genotype_file`."""
    (directory / "genotype.txt").write_text(text, "utf-8")
    return read_genotype_file(directory / "genotype.txt", *sizes, **options)


@st.composite
def generate_wirings(draw):
    nodes = range(2, 2 + draw(st.integers(1, 4)))
    sources = [0, 1] + [draw(st.integers(0, node - 1)) for node in nodes[1:] for _ in range(2)]
    edges = [[draw(st.sampled_from(get_args(Op))), source] for source in sources]
    concat = [node for node in nodes if node not in sources or draw(st.booleans())]
    return {"edges": edges, "concat": concat}


def generate_genotypes(space):
    """Return a Hypothesis strategy for the canonical genotypes of `space`."""
    return st.tuples(*(st.integers(0, gene.size - 1) for gene in space.genes)).map(
        space.canonicalize
    )


def list_test_genotypes(space, count):
    """Return `count` prior samples, `count` uniform samples, and all predefined genotypes."""
    rng, sizes = np.random.default_rng(0), [gene.size for gene in space.genes]
    return [
        *(space.sample_genotype(rng) for _ in range(count)),
        *(space.canonicalize(tuple(rng.integers(sizes).tolist())) for _ in range(count)),
        *space.list_smallest_genotypes(),
        *(
            genotype
            for series in space.list_seed_genotypes() + space.list_baseline_genotypes()
            for genotype in series
        ),
    ]


@torch.no_grad()
def assert_feature_maps_match_module(spec):
    """Check `spec.list_feature_maps()` against the built module's real outputs."""
    features = spec.build().eval()
    outputs = features.compute_stage_outputs(torch.zeros(1, 3, *spec.input_size))
    assert spec.list_feature_maps() == [
        (output.shape[1], stride, tuple(output.shape[2:]))
        for output, stride in zip(outputs, features.strides, strict=True)
    ]


def assert_meets_requirements(space, genotype, requirements):
    """Check that `genotype` is canonical and meets `requirements`. Return its spec."""
    assert space.canonicalize(genotype) == genotype
    spec = parse_architecture(space.get_architecture(genotype))
    sizes = {feature_map.stride: feature_map.size for feature_map in spec.list_feature_maps()}
    assert sizes.keys() >= set(requirements.output_strides)
    if requirements.aligned:
        for stride, size in sizes.items():
            assert size == tuple(np.ceil(np.divide(spec.input_size, stride)))
    return spec


def assert_onnx_matches_torch(network):
    """Check the ONNX model's output and MAC count against `network` in eval mode.

    The conversion starts from the network's current mode. Returns the ONNX model.
    """
    model = convert_image_model(network, network.input_size)
    onnx.checker.check_model(model, full_check=True)
    images, was_training = torch.rand(1, 3, *network.input_size), network.training
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        expected = network.eval()(images).numpy()
    network.train(was_training)
    (logits,) = open_session(model.SerializeToString(), 1).run(None, {"input": images.numpy()})
    np.testing.assert_allclose(logits, expected, atol=1e-4 * max(1, np.abs(expected).max()))
    assert sum(count_macs_by_node(model).values()) == counter.get_total_flops() // 2
    return model
