"""A network of any space, without a head."""

from collections.abc import Collection, Sequence

import safetensors.torch
from torch import Tensor, nn

from edgenas.core.errors import EdgenasError
from edgenas.core.records import Architecture
from edgenas.spaces.base import Normalize
from edgenas.spaces.registry import parse_architecture


class Backbone(nn.Module):
    """Maps RGB images in 0..1, as NCHW, to the last stage's feature map."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        spec = parse_architecture(architecture).as_backbone()
        self.normalise, self.features = Normalize(), spec.build()
        self.input_size = spec.input_size
        self.channels, self.strides = self.features.channels, self.features.strides

    def forward(self, images: Tensor) -> Tensor:
        return self.features(self.normalise(images))

    def feature_maps(self, images: Tensor) -> list[Tensor]:
        """Return each stage's feature map, in the order of `channels` and `strides`."""
        return self.features.compute_stage_outputs(self.normalise(images))

    def load_weights(self, weights: bytes) -> None:
        """Load the safetensors bytes of a model that contains this backbone under any prefix."""
        tensors, keys = safetensors.torch.load(weights), list(self.state_dict())
        prefix = _find_key_prefix(keys, tensors)
        self.load_state_dict({key: tensors[prefix + key] for key in keys})


def _find_key_prefix(keys: Sequence[str], stored_keys: Collection[str]) -> str:
    """Return the module path prefix under which `stored_keys` has all of `keys`."""
    if all(key in stored_keys for key in keys):
        return ""
    candidates = (key.removesuffix(keys[0]) for key in stored_keys if key.endswith(f".{keys[0]}"))
    prefixes = sorted(
        prefix for prefix in candidates if all(prefix + key in stored_keys for key in keys)
    )
    if not prefixes:
        raise EdgenasError(
            f"The weights do not match the backbone: no key prefix has all of its {len(keys)} "
            f"tensors ({keys[0]} to {keys[-1]}). Use weights that were trained for this network."
        )
    if len(prefixes) > 1:
        raise EdgenasError(
            f"The weights contain the backbone under {len(prefixes)} key prefixes "
            f"({', '.join(prefixes)}). Use the weights of a model with one backbone."
        )
    return prefixes[0]
