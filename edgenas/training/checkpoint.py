"""The state from which a training resumes with bit-identical results."""

from collections.abc import Sequence

import safetensors.torch
import torch
from torch import nn
from torch.optim import Optimizer

from edgenas.core.records import JsonObject, Record
from edgenas.training.model import dump_tensors
from edgenas.training.monitor import MonitorState


class TrainerState(Record):
    """A training's progress. Each step's random state derives from the seed and `steps`."""

    steps: int = 0
    seconds: float = 0.0
    monitor: MonitorState | None = None
    loss_scaler: JsonObject = {}  # noqa: RUF012 - pydantic copies it
    search: JsonObject = {}  # noqa: RUF012
    """The SupernetSearchState, in a supernet search."""


class Checkpoint(Record):
    """A training's progress and tensors."""

    position: TrainerState
    tensors: bytes
    """A safetensors file of the model's and the optimizers' state."""


def dump_state(model: nn.Module, optimizers: Sequence[Optimizer]) -> bytes:
    """Return a safetensors file with the keys model/NAME and OPTIMIZER/PARAMETER/NAME."""
    tensors = {f"model/{name}": tensor for name, tensor in model.state_dict().items()}
    for optimizer_index, optimizer in enumerate(optimizers):
        for parameter_index, state in optimizer.state_dict()["state"].items():
            prefix = f"{optimizer_index}/{parameter_index}"
            tensors |= {f"{prefix}/{name}": tensor for name, tensor in state.items()}
    return dump_tensors(tensors)


def load_state(content: bytes, model: nn.Module, optimizers: Sequence[Optimizer]) -> None:
    """Load a file from `dump_state` into `model` and `optimizers`."""
    weights, states = {}, [optimizer.state_dict() for optimizer in optimizers]
    parameters = [
        [parameter for group in optimizer.param_groups for parameter in group["params"]]
        for optimizer in optimizers
    ]
    for key, tensor in safetensors.torch.load(content).items():
        match key.split("/"):
            case ["model", name]:
                weights[name] = tensor
            case [optimizer_key, parameter_key, name]:
                optimizer_index, parameter_index = int(optimizer_key), int(parameter_key)
                parameter = parameters[optimizer_index][parameter_index]
                if tensor.shape == parameter.shape:  # rounding depends on the memory format
                    tensor = torch.empty_like(parameter).copy_(tensor)
                states[optimizer_index]["state"].setdefault(parameter_index, {})[name] = tensor
    model.load_state_dict(weights)
    for optimizer, state in zip(optimizers, states, strict=True):
        optimizer.load_state_dict(state)
