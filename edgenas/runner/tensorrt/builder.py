"""Builds a serialized engine from an ONNX model, on TensorRT 8.5 to 11."""

from __future__ import annotations

from pathlib import Path
from typing import Any, NamedTuple

from ..atomic_write import write_atomically
from .bindings import Bindings

MAX_OPTIMIZATION_LEVEL = 5


class BuildOptions(NamedTuple):
    """The settings of one engine build."""

    precision: str
    """The ONNX model's precision. Only TensorRT 8, which has no strong typing, needs a flag."""
    max_batch: int = 1
    optimization_level: int = MAX_OPTIMIZATION_LEVEL
    workspace_bytes: int = 2**30
    timing_cache: Path | None = None


def build_engine(bindings: Bindings, model: bytes, options: BuildOptions) -> bytes:
    """Return the serialized engine (the plan) of a serialized ONNX `model`."""
    trt = bindings.trt
    bindings.errors.clear()
    builder = trt.Builder(bindings.logger)
    # Flags are looked up by name, since their bits moved between versions.
    flags = trt.NetworkDefinitionCreationFlag
    is_strongly_typed = hasattr(flags, "STRONGLY_TYPED")
    network = builder.create_network(
        1 << int(flags.STRONGLY_TYPED if is_strongly_typed else flags.EXPLICIT_BATCH)
    )
    parser = trt.OnnxParser(network, bindings.logger)
    if not parser.parse(model):
        details = (str(parser.get_error(index)) for index in range(parser.num_errors))
        raise bindings.create_error("read the model", *details)

    config = builder.create_builder_config()
    config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, options.workspace_bytes)
    if options.precision == "fp32":
        config.clear_flag(trt.BuilderFlag.TF32)  # on by default, and as coarse as FP16
    elif not is_strongly_typed:
        config.set_flag(getattr(trt.BuilderFlag, options.precision.upper()))
    if hasattr(config, "builder_optimization_level"):  # from 8.6
        config.builder_optimization_level = options.optimization_level
    if options.max_batch > 1:
        profile = _create_batch_profile(builder, network, options.max_batch)
        config.add_optimization_profile(profile)
    cache = _attach_timing_cache(config, options.timing_cache) if options.timing_cache else None
    bindings.errors.clear()

    plan = builder.build_serialized_network(network, config)
    if plan is None:
        raise bindings.create_error("build the engine")
    if options.timing_cache and cache is not None:
        write_atomically(options.timing_cache, bytes(cache.serialize()))
    return bytes(plan)


def _create_batch_profile(builder: Any, network: Any, max_batch: int) -> Any:
    """Return a profile that is optimized for batch 1, to which the latency budget applies."""
    profile = builder.create_optimization_profile()
    for tensor in map(network.get_input, range(network.num_inputs)):
        item_shape = tuple(tensor.shape)[1:]
        profile.set_shape(tensor.name, (1, *item_shape), (1, *item_shape), (max_batch, *item_shape))
    return profile


def _attach_timing_cache(config: Any, path: Path) -> Any:
    """Attach and return the cache at `path`, or an empty one if TensorRT rejects that cache."""
    for content in (path.read_bytes() if path.exists() else b"", b""):
        cache = config.create_timing_cache(content)
        if cache is not None and config.set_timing_cache(cache, False):
            return cache
    return None
