"""Fetching pretrained weights before a run starts, so that a failure leaves no run behind."""

from edgenas.core.progress import ProgressReporter
from edgenas.device.guard import MemoryGuard

_BACKBONE_BYTES = 256 * 2**20


def require_backbone(name: str, guard: MemoryGuard, progress: ProgressReporter) -> None:
    """Download and load the backbone `name`. Raises EdgenasError if it is unavailable."""
    # timm takes seconds to import, and only pretrained networks need it.
    from edgenas.spaces.pretrained.backbones import load_backbone

    progress.start_stage(f"Loading {name}")
    guard.require_memory(_BACKBONE_BYTES, "Loading a pretrained network")
    load_backbone(name)
