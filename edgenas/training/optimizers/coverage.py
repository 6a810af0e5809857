"""A check that each trainable parameter is updated by exactly one optimizer."""

from collections import Counter
from collections.abc import Sequence

from torch import nn
from torch.optim import Optimizer


def require_optimizer_coverage(model: nn.Module, optimizers: Sequence[Optimizer]) -> None:
    """Raise ValueError unless each trainable parameter of `model` is in exactly one optimizer.

    A parameter in no optimizer keeps its initial value, and a parameter in two is updated
    twice per step. PyTorch reports neither.
    """
    occurrence_counts = Counter(
        id(parameter)
        for optimizer in optimizers
        for group in optimizer.param_groups
        for parameter in group["params"]
    )
    counts_by_name = {
        name: occurrence_counts[id(parameter)]
        for name, parameter in model.named_parameters()
        if parameter.requires_grad
    }
    problems = []
    if missing := [name for name, count in counts_by_name.items() if count == 0]:
        problems.append(f"in no optimizer: {', '.join(missing)}")
    if duplicated := [name for name, count in counts_by_name.items() if count > 1]:
        problems.append(f"in more than one optimizer: {', '.join(duplicated)}")
    if problems:
        raise ValueError(
            f"{type(model).__name__} has trainable parameters that are {'; and '.join(problems)}. "
            "Add each to exactly one optimizer, or set its requires_grad to False."
        )
