"""Selecting the convolutions that Muon and identity initialization may change."""

from contextlib import ExitStack

from torch import Tensor, nn

from edgenas.training.model import Network
from edgenas.training.validation import use_eval_mode


def list_hidden_convolutions(model: nn.Module) -> list[nn.Conv2d]:
    """Return the trainable convolutions whose weights' scale is free, in module order.

    Muon fixes each weight's norm, and divides by it. So this excludes a head's convolution that
    no batch norm follows, such as a prediction layer, and any weight that is all zeros.
    """
    excluded = _find_unnormalized_head_convolutions(model) if isinstance(model, Network) else set()
    return [
        conv
        for conv in _list_convolutions(model)
        if conv not in excluded and conv.weight.requires_grad and conv.weight.any()
    ]


def _find_unnormalized_head_convolutions(network: Network) -> set[nn.Conv2d]:
    """Run one image, and return the head convolutions with an output that no batch norm reads.

    The order of a module's attributes does not show its data flow.
    """
    heads = nn.ModuleList(
        head for head in (network.head, network.auxiliary_head) if head is not None
    )
    convs = _list_convolutions(heads)
    if not convs:
        return set()
    conv_outputs: list[tuple[nn.Module, Tensor]] = []
    norm_inputs: list[Tensor] = []
    with ExitStack() as stack, use_eval_mode(network):
        for module in heads.modules():
            if isinstance(module, nn.Conv2d):
                stack.enter_context(
                    module.register_forward_hook(
                        lambda conv, _, output: conv_outputs.append((conv, output))
                    )
                )
            elif isinstance(module, nn.BatchNorm2d):
                stack.enter_context(
                    module.register_forward_pre_hook(
                        lambda _, inputs: norm_inputs.append(inputs[0])
                    )
                )
        network.compute_weighted_outputs(convs[0].weight.new_zeros(1, 3, *network.input_size))
    normalized_ids = set(map(id, norm_inputs))
    normalized = {conv for conv, output in conv_outputs if id(output) in normalized_ids}
    normalized -= {conv for conv, output in conv_outputs if id(output) not in normalized_ids}
    return {conv for conv in convs if conv not in normalized}


def _list_convolutions(model: nn.Module) -> list[nn.Conv2d]:
    return [module for module in model.modules() if isinstance(module, nn.Conv2d)]
