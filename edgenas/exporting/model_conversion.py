"""Building a task's model and converting it to FP32 ONNX graphs."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import onnx

from edgenas.core.records import Architecture, Stage
from edgenas.device.guard import MemoryGuard
from edgenas.onnx_graph.analysis import count_macs_by_node, summarize_stages
from edgenas.onnx_graph.conversion import convert_to_onnx
from edgenas.tasks.task import GraphSpec, Task
from edgenas.training.model import TaskModel

# The module, its folded weights, the graph, and the copies that shape inference makes.
_CONVERSION_BYTES_PER_WEIGHT = 4 * 8


class ConvertedGraph(NamedTuple):
    spec: GraphSpec
    model: onnx.ModelProto

    def count_macs(self) -> int:
        """Return the multiply-adds of one call."""
        return sum(count_macs_by_node(self.model).values())


class ConvertedModel(NamedTuple):
    model: TaskModel
    graphs: list[ConvertedGraph]

    def summarize_stages(self, calls_per_image: Mapping[str, float] | None = None) -> list[Stage]:
        """Return the first graph's stages, and then one stage for all calls of each other graph.

        `calls_per_image`, by graph name, replaces the task's estimates.
        """
        image_graph, *other_graphs = self.graphs
        stages = summarize_stages(image_graph.model)
        for graph in other_graphs:
            calls = (calls_per_image or {}).get(graph.spec.name, graph.spec.calls_per_image)
            dims = graph.model.graph.output[0].type.tensor_type.shape.dim
            stage = Stage(
                name=graph.spec.name,
                layers=f"a graph of its own, with {calls:.3g} calls per image",
                output_shape=[dim.dim_value for dim in dims[1:]],
                macs=round(calls * graph.count_macs()),
            )
            stages.append(stage)
        return stages


def convert_model(
    task: Task[Any, Any],
    architecture: Architecture,
    guard: MemoryGuard,
    weights: bytes | None = None,
) -> ConvertedModel:
    """Build and convert `architecture` if `guard` has the memory. Without `weights`, they are
    random."""
    required_bytes = _CONVERSION_BYTES_PER_WEIGHT * task.estimate_weight_count(architecture)
    guard.require_memory(required_bytes, "Converting the network to ONNX")
    model = task.load_model(architecture, guard, weights)
    graphs = [
        ConvertedGraph(spec, convert_to_onnx(spec.module, dict(spec.inputs), spec.output_names))
        for spec in task.list_export_graphs(model)
    ]
    return ConvertedModel(model, graphs)
