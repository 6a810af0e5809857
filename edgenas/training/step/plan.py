"""The constraints on step plans. The logical batch is the same under every plan."""

from typing import Literal

import torch

from edgenas.core.errors import EdgenasError
from edgenas.core.records import Amp, Record
from edgenas.device.detection import Machine
from edgenas.device.profiles import Profile


class PlanRules(Record):
    """The settings that the profile and machine fix. `Planner` selects the rest per network."""

    device: Literal["cpu", "cuda"] = "cpu"
    amp: Amp = "off"
    amp_only_if_faster: bool = False
    max_micro_batch_size: int | None = None
    checkpointing: bool | Literal["auto"] = "auto"
    cuda_graphs: bool = False


def create_plan_rules(profile: Profile, machine: Machine) -> PlanRules:
    """Resolve the profile's training settings. Raises EdgenasError if they need a missing GPU."""
    uses_gpu, training = profile.hardware.kind != "cpu", profile.training
    if uses_gpu:
        require_cuda()
    return PlanRules(
        device="cuda" if uses_gpu else "cpu",
        amp=_detect_native_amp(uses_gpu, machine) if training.amp == "auto" else training.amp,
        amp_only_if_faster=training.amp == "auto" and not uses_gpu,
        max_micro_batch_size=training.micro_batch_size,
        checkpointing=training.checkpointing,
        cuda_graphs=uses_gpu and training.cuda_graphs,
    )


def require_cuda() -> None:
    """Raise EdgenasError unless torch can use a GPU."""
    if not torch.cuda.is_available():
        raise EdgenasError(
            f"This profile needs the GPU, but CUDA is not available in torch {torch.__version__}. "
            "Install a CUDA build of torch (on a Jetson, the build for its JetPack version: see "
            "docs/jetson.md), or use --profile cpu."
        )


def autocast(device: str, amp: Amp) -> torch.autocast:
    """Return the autocast context for `amp`, which is safe inside a CUDA graph."""
    dtype = torch.float16 if amp == "fp16" else torch.bfloat16
    # Cached casts of the weights would outlive the capture of a CUDA graph.
    return torch.autocast(device, dtype, enabled=amp != "off", cache_enabled=False)


def _detect_native_amp(uses_gpu: bool, machine: Machine) -> Amp:
    if uses_gpu:
        # torch.cuda.is_bf16_supported() also counts emulation, which is slow.
        return "bf16" if torch.cuda.get_device_capability()[0] >= 8 else "fp16"
    return "bf16" if "avx512_bf16" in machine.cpu_flags else "off"
