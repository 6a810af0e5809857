"""Running a task's own predictor on its PyTorch modules."""

from typing import Any

import numpy as np
import torch

from edgenas.device.guard import MemoryGuard
from edgenas.exporting.bundle import BundleMetadata, create_predictor_files
from edgenas.runner.bundle import GraphRunner, InMemoryBundle
from edgenas.runner.predictors import load_predictor
from edgenas.runner.predictors.base import Predictor
from edgenas.tasks.task import GraphSpec, Task
from edgenas.training.model import TaskModel


def create_torch_predictor(
    task: Task[Any, Any], model: TaskModel, classes: list[str], device: str, guard: MemoryGuard
) -> Predictor:
    """Move `model` to `device` for inference, and return a predictor that runs it in FP32."""
    model.eval().to(device)
    if predictor := task.create_batched_predictor(model, device, guard):
        return predictor
    graphs = task.list_export_graphs(model)
    calls_per_image = {graph.name: graph.calls_per_image for graph in graphs}
    files = create_predictor_files(
        BundleMetadata(task.spec, model.input_size, calls_per_image),
        task.create_bundle_assets(model, classes, "fp32", 1),
    )
    runners = {graph.name: _create_runner(graph, device) for graph in graphs}
    return load_predictor(InMemoryBundle(files, runners))


def _create_runner(graph: GraphSpec, device: str) -> GraphRunner:
    @torch.no_grad()
    def run_graph(inputs: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        outputs = graph.module(
            *(torch.tensor(inputs[name], device=device) for name in graph.inputs)
        )
        if graph.append_softmax:
            return {"probabilities": outputs.softmax(dim=1).cpu().numpy()}
        tensors = [outputs] if isinstance(outputs, torch.Tensor) else outputs
        named_tensors = zip(graph.output_names, tensors, strict=True)
        return {name: tensor.cpu().numpy() for name, tensor in named_tensors}

    return run_graph
