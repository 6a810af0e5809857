"""Loads a backbone from the model hub or a file. Only this module and `conversion` need timm."""

import difflib
import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import huggingface_hub
import safetensors.torch
import timm
import torch
from torch import Tensor, nn

from edgenas.core.errors import EdgenasError
from edgenas.spaces.base import FeatureExtractor
from edgenas.spaces.pretrained.conversion import UnsupportedModelError, convert_model, plan_model
from edgenas.spaces.pretrained.spec import PretrainedSpec

_HUB_FILE = "model.safetensors"
_MAX_FILE_BYTES = 2**30
_SUPPORTED_FAMILIES_TEXT = (
    "The supported families are ResNet (such as resnet18), MobileNetV3 (mobilenetv3_small_100), "
    "MobileNetV4-conv (mobilenetv4_conv_small) and EfficientNet and its variants "
    "(efficientnet_b0, mobilenetv2_100)."
)


class PretrainedBackbone(NamedTuple):
    """A backbone with its weights, and the input normalization that it was trained with."""

    features: FeatureExtractor
    mean: tuple[float, ...]
    std: tuple[float, ...]


def plan_backbone(backbone: str) -> PretrainedSpec:
    """Return the backbone's spec, without a download. `backbone` is NAME or NAME=FILE."""
    name = backbone.partition("=")[0]
    with _wrap_unsupported_error(name):
        return plan_model(_create_meta_model(name), backbone)[0]


def load_backbone(backbone: str) -> PretrainedBackbone:
    """Load the weights of `backbone`, downloading them unless it has the form NAME=FILE."""
    name = backbone.partition("=")[0]
    with _wrap_unsupported_error(name), torch.random.fork_rng(devices=[]):
        model = _create_meta_model(name)
        plan_model(model, backbone)  # reject an unsupported model before downloading it
        config: Any = model.pretrained_cfg
        _load_weights(model, get_weights_path(backbone, model), name)
        return PretrainedBackbone(convert_model(model, backbone), config["mean"], config["std"])


def get_weights_path(backbone: str, model: nn.Module | None = None) -> Path:
    """Return the local path of the backbone's weights, downloading them if necessary."""
    name, _, file = backbone.partition("=")
    if file:
        return Path(file)
    config: Any = (model or _create_meta_model(name)).pretrained_cfg
    return _download_weights(name, config.get("hf_hub_id"))


@contextmanager
def _wrap_unsupported_error(name: str) -> Iterator[None]:
    try:
        yield
    except UnsupportedModelError as error:
        raise EdgenasError(
            f"{name} cannot be searched: {error}. {_SUPPORTED_FAMILIES_TEXT}"
        ) from error


def _create_meta_model(name: str) -> nn.Module:
    try:
        with torch.device("meta"):
            return timm.create_model(name, num_classes=0)
    except RuntimeError as error:
        model_names = timm.list_models(pretrained="." in name)
        if name in model_names:  # every supported model can be created on the meta device
            raise UnsupportedModelError("the model belongs to an unsupported family") from error
        matches = difflib.get_close_matches(name, model_names, 1)
        suggestion = f" Did you mean {matches[0]}?" if matches else ""
        raise EdgenasError(
            f"timm has no model {name!r}.{suggestion} {_SUPPORTED_FAMILIES_TEXT}"
        ) from error


def _download_weights(name: str, repository: str | None) -> Path:
    alternatives = f"--space timm:{name}=FILE, for that backbone alone. "
    alternatives += "Or search from scratch, with --space edge."
    if not repository:
        raise EdgenasError(
            f"The model hub has no weights for {name}. Pass a file as {alternatives}"
        )
    # Skip the check for updates, which would block on a board with no network.
    if isinstance(cached := huggingface_hub.try_to_load_from_cache(repository, _HUB_FILE), str):
        return Path(cached)
    try:
        return Path(huggingface_hub.hf_hub_download(repository, _HUB_FILE))
    except Exception as error:  # the exception types depend on huggingface_hub's HTTP library
        raise EdgenasError(
            f"The weights of {name} could not be downloaded ({type(error).__name__}). Connect to "
            f"the internet once, or copy {huggingface_hub.hf_hub_url(repository, _HUB_FILE)} here "
            f"from another machine and pass it as {alternatives}"
        ) from error


def _load_weights(model: nn.Module, path: Path, name: str) -> None:
    tensors, expected = _read_tensors(path), model.state_dict()
    for key, tensor in expected.items():
        if key.endswith("num_batches_tracked"):
            tensors[key] = torch.tensor(0)
        elif not isinstance(tensors.get(key), Tensor) or tensors[key].shape != tensor.shape:
            raise EdgenasError(
                f"{path} does not contain the weights of {name}: the tensor {key} of shape "
                f"{list(tensor.shape)} is missing."
            )
        elif not tensors[key].isfinite().all():
            raise EdgenasError(
                f"The weights in {path} are corrupt: {key} contains NaN or infinity."
            )
    converted = {key: tensors[key].to(tensor.dtype) for key, tensor in expected.items()}
    model.load_state_dict(converted, assign=True)


def _read_tensors(path: Path) -> dict[str, Any]:
    try:
        if (size_bytes := path.stat().st_size) > _MAX_FILE_BYTES:
            raise EdgenasError(
                f"{path} is {size_bytes / 2**30:.2f} GiB, and the limit for a backbone is "
                f"{_MAX_FILE_BYTES / 2**30:g} GiB."
            )
        if path.suffix.lower() == ".safetensors":
            return safetensors.torch.load_file(path)
        state_dict = torch.load(path, map_location="cpu", weights_only=True)
        state_dict = state_dict.get("state_dict", state_dict)
        return {key.removeprefix("module."): tensor for key, tensor in state_dict.items()}
    except OSError as error:
        raise EdgenasError(
            f"Cannot read the weights {path}: {error.strerror or 'No such file'}. "
            "If a run started with this file, restore it to that path."
        ) from error
    except (
        safetensors.SafetensorError, pickle.UnpicklingError,
        AttributeError, EOFError, IndexError, KeyError, RuntimeError, ValueError,
    ) as error:  # fmt: skip
        raise EdgenasError(
            f"{path} is neither a complete .safetensors file nor a PyTorch state dict of "
            "plain tensors."
        ) from error
