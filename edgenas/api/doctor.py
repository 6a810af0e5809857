"""`edgenas doctor`."""

import importlib.metadata
import importlib.util
import os
import platform
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import psutil

from edgenas import __version__
from edgenas.core.errors import EdgenasError
from edgenas.core.files import get_cache_directory
from edgenas.core.progress import ProgressReporter
from edgenas.core.units import format_bytes
from edgenas.device.board import Jetson
from edgenas.device.detection import Machine, detect_machine
from edgenas.device.guard import GuardSettings
from edgenas.device.profiles import Profile, select_profile

_LIBRARIES = ("torch", "numpy", "onnx", "onnxruntime", "tensorrt")
_L4T_WITH_STRICT_NVMAP = (36, 4, 7)


@dataclass
class Diagnosis:
    findings: dict[str, str] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)
    """The faults that prevent the profile from running."""
    advice: list[str] = field(default_factory=list)

    @contextmanager
    def collect_problems(self) -> Iterator[None]:
        try:
            yield
        except EdgenasError as error:
            self.problems.append(str(error))
        except (ImportError, OSError) as error:
            self.problems.append(f"A library does not load: {error}. Install it again.")


def diagnose_machine(profile: str = "auto") -> Diagnosis:
    """Inspect this machine, and test that `profile` can train and measure on it."""
    machine, memory = detect_machine(), psutil.virtual_memory()
    diagnosis = Diagnosis(
        {
            "edgenas": __version__,
            "Python": platform.python_version(),
            "CPU": f"{machine.cpu}, {os.cpu_count()} cores",
            "Memory": f"{memory.available / 2**30:.1f} of {memory.total / 2**30:.1f} GiB available",
            "NVIDIA GPU": machine.gpu or ("integrated" if machine.is_jetson else "none"),
            "Jetson": str(machine) if machine.is_jetson else "no",
        }
    )
    if machine.is_jetson:
        _inspect_jetson(machine, diagnosis)
    diagnosis.findings |= {name: _get_package_version(name) for name in _LIBRARIES}
    try:
        cache_root = get_cache_directory("images").parent
        diagnosis.findings["Cache"] = (
            f"{cache_root}, {shutil.disk_usage(cache_root).free / 2**30:.0f} GiB free"
        )
    except OSError as error:
        diagnosis.problems.append(f"The cache is not writable ({error}). Set EDGENAS_CACHE.")
    with diagnosis.collect_problems():
        selected = select_profile(profile, machine)
        diagnosis.findings["Profile"] = f"{selected.name} ({selected.description})"
        for check in (_check_training, _check_timing):
            with diagnosis.collect_problems():
                check(selected, machine, diagnosis.findings)
    return diagnosis


def _get_package_version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "installed" if importlib.util.find_spec(package) else "not installed"


def _inspect_jetson(machine: Machine, diagnosis: Diagnosis) -> None:
    board, l4t = Jetson(machine.root), ".".join(map(str, machine.l4t))
    telemetry = board.read()
    diagnosis.findings |= {
        "JetPack": f"{machine.jetpack or 'unknown'} (L4T {l4t or 'unknown'})",
        "Power mode": board.get_power_mode(),
        "Temperature": "unknown" if telemetry.celsius is None else f"{telemetry.celsius:.0f} C",
        "Power": "no rails found" if telemetry.watts is None else f"{telemetry.watts:.1f} W",
    }
    is_hidden_by_venv = not machine.has_tensorrt and any(
        machine.root.glob("usr/lib/python3*/dist-packages/tensorrt")
    )
    advice_conditions = {
        "JetPack's TensorRT is installed, but this Python cannot see it. Make the venv with "
        "`python3 -m venv --system-site-packages`.": is_hidden_by_venv,
        "The power mode's name cannot be read. Start a container with "
        "deploy/run-container.sh, which mounts it.": board.get_mode_name() is None,
        "Search in the power mode that you will deploy in: `sudo nvpmodel -q` shows it, and -m "
        "sets it. The clocks now fall when idle; `sudo jetson_clocks` pins them until a reboot, "
        "for steadier timings.": not board.has_pinned_clocks(),
        "The board is throttling, so timing will wait. Check its fan.": telemetry.is_throttled,
        "This L4T often refuses GPU memory (NvMap error 12) that seems free. Close the desktop, "
        "or lower --memory-budget.": machine.l4t == _L4T_WITH_STRICT_NVMAP,
    }
    diagnosis.advice += [advice for advice, applies in advice_conditions.items() if applies]


def _check_training(profile: Profile, machine: Machine, findings: dict[str, str]) -> None:
    # Imported here, so that a broken installation is reported as a problem.
    import torch

    from edgenas.training.step.guards import create_memory_guards
    from edgenas.training.step.plan import create_plan_rules

    rules = create_plan_rules(profile, machine)
    try:
        images = torch.ones(1, 1, 3, 3, device=rules.device)
        torch.conv2d(images, images).cpu().numpy()
    except RuntimeError as error:
        fix = (
            "It was built for NumPy 1: run `pip install 'numpy<2'`."
            if "numpy" in str(error).lower()
            else "Install the build that is made for this GPU or JetPack: see docs/jetson.md."
        )
        problem = str(error).splitlines()[0]
        raise EdgenasError(f"torch {torch.__version__} fails here ({problem}). {fix}") from error
    cuda = f" (CUDA {torch.version.cuda})" if rules.device == "cuda" else ""
    findings["Training"] = f"on {rules.device}{cuda}, mixed precision {rules.amp}"
    with create_memory_guards(
        rules.device, machine.is_jetson, GuardSettings(profile.memory.share)
    ) as guards:
        usage = guards.training.get_memory_usage()
    findings["Memory budget"] = f"{format_bytes(usage.budget_bytes)} of {usage.kind} by default"


def _check_timing(profile: Profile, machine: Machine, findings: dict[str, str]) -> None:
    from edgenas.measurement.factory import create_backend

    backend = create_backend(profile.latency, machine, ProgressReporter())
    backend.calibrate()
    conditions = backend.conditions
    findings["Timing"] = (
        f"{conditions.runtime} {conditions.runtime_version}, {conditions.precision}"
    )
