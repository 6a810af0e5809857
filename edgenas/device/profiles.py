"""Profiles: validated TOML settings for training and measurement on one kind of device."""

import functools
import os
from pathlib import Path
from typing import Annotated, Any, Literal

import tomli
from pydantic import AfterValidator, BeforeValidator, Field, ValidationError, model_validator

from edgenas.core.errors import EdgenasError, format_validation_error
from edgenas.core.files import read_user_text
from edgenas.core.records import Precision, Record
from edgenas.core.units import parse_seconds
from edgenas.device.detection import Machine, detect_machine

_MIN_TIME_S, _MAX_TIME_S = 10, 30 * 86400


def _require_time_in_range(time_s: float) -> float:
    if not _MIN_TIME_S <= time_s <= _MAX_TIME_S:
        raise ValueError(
            f"must be from {_MIN_TIME_S} seconds to {_MAX_TIME_S // 86400} days, not {time_s:g} s; "
            "give a unit, as in 90s, 10m or 2h"
        )
    return time_s


Seconds = Annotated[float, BeforeValidator(parse_seconds), AfterValidator(_require_time_in_range)]
BatchSize = Annotated[int, Field(ge=2, le=65536)]
_L4T_OF_JETPACK_6 = (36,)


@functools.cache
def _get_vector_lane_count() -> int:
    """Return ONNX Runtime's channel alignment: the float32 lanes of a register, at least 8."""
    return 16 if "avx512f" in detect_machine().cpu_flags else 8


def _resolve_width_multiple(multiple: object) -> object:
    return _get_vector_lane_count() if multiple == "vector" else multiple


WidthMultiple = Annotated[Literal[4, 8, 16, 32, 64], BeforeValidator(_resolve_width_multiple)]


class Hardware(Record):
    """The machines that a profile applies to."""

    kind: Literal["cpu", "cuda", "jetson"]
    compatible: tuple[str, ...] = ()
    """For a Jetson: at least one of these must occur in its device tree's `compatible` list."""

    def matches(self, machine: Machine) -> bool:
        if self.kind == "jetson":
            identifiers = " ".join(machine.compatible)
            is_compatible = any(part in identifiers for part in self.compatible or [""])
            is_too_old = () < machine.l4t < _L4T_OF_JETPACK_6
            return machine.is_jetson and is_compatible and not is_too_old
        return self.kind == "cpu" or machine.gpu is not None


class LatencySettings(Record):
    """The runtime and precision in which latency is measured."""

    runtime: Literal["onnxruntime", "tensorrt", "torch"]
    precision: Precision
    threads: int = Field(1, ge=1, le=256)
    width_multiple: dict[Precision, WidthMultiple]

    @model_validator(mode="after")
    def _validate_width_multiple(self) -> "LatencySettings":
        if self.precision not in self.width_multiple:
            raise ValueError(f"width_multiple has no entry for the precision {self.precision}")
        return self


class TrainingSettings(Record):
    """The batch size, and the options that the memory planner may use."""

    amp: Literal["auto", "off", "bf16", "fp16"]
    batch_size: BatchSize
    micro_batch_size: BatchSize | None = None
    checkpointing: bool | Literal["auto"]
    cuda_graphs: bool = True


class MemorySettings(Record):
    """The default memory budget."""

    share: float = Field(gt=0, lt=1)
    """The fraction of the memory free at startup that a command may use."""


class SupernetSizes(Record):
    """Overrides of the algorithm's sizes, unless a search specifies epochs or a preset."""

    channels: int | None = Field(default=None, ge=2, le=512)
    batch_size: BatchSize | None = None


class SearchDefaults(Record):
    """The default time limits and supernet sizes of a search."""

    time: Seconds
    sample_time: Seconds
    supernet: SupernetSizes = SupernetSizes()


class Profile(Record):
    """A complete profile, with `extends` resolved."""

    name: str
    description: str
    hardware: Hardware
    latency: LatencySettings
    training: TrainingSettings
    memory: MemorySettings
    search: SearchDefaults


def list_builtin_profiles() -> dict[str, Path]:
    """Return the path of each built-in profile, by name."""
    module_directory = Path(__file__).parent
    # A wheel has the profiles inside the package. A checkout has them in the repository root.
    wheel_directory = module_directory / "builtin_profiles"
    directory = (
        wheel_directory if wheel_directory.is_dir() else module_directory.parent.parent / "profiles"
    )
    return {path.stem: path for path in sorted(directory.glob("*.toml"))}


def load_profile(name_or_file: str | os.PathLike[str]) -> Profile:
    """Return the built-in profile with this name, or else the profile in this TOML file."""
    path = _resolve_profile_path(os.fspath(name_or_file), Path())
    try:
        return Profile.model_validate({"name": path.stem} | _read_inherited_settings(path, ()))
    except ValidationError as error:
        message = f"The profile {path} is not valid: {format_validation_error(error)}."
        if any(detail["type"] == "missing" for detail in error.errors()):
            message += ' To inherit missing keys, start the file with a line like extends = "cpu".'
        raise EdgenasError(message) from error


def detect_profile(machine: Machine) -> Profile:
    """Return the most specific built-in profile that matches `machine`."""
    if not machine.is_jetson:
        gpu_profile = "cuda" if machine.has_tensorrt else "cuda-torch"
        return load_profile(gpu_profile if machine.gpu else "cpu")
    if () < machine.l4t < _L4T_OF_JETPACK_6:
        raise EdgenasError(
            f"Searching needs JetPack 6 or later, but this is JetPack {machine.jetpack}. "
            "On JetPack 5.1, export a bundle on another machine and run its run.py."
        )
    for profile in map(load_profile, list_builtin_profiles()):
        if profile.hardware.kind == "jetson" and profile.hardware.matches(machine):
            return profile
    raise EdgenasError(
        f"No built-in profile matches this machine ({machine}). To use a container, start it with "
        "deploy/run-container.sh, which mounts the device tree. For an unsupported board, write a "
        "profile that extends a Jetson profile. --profile cpu runs on any machine."
    )


def select_profile(name_or_file: str | os.PathLike[str], machine: Machine) -> Profile:
    """Return the profile for a --profile value. Raise EdgenasError unless it matches `machine`."""
    if name_or_file == "auto":
        return detect_profile(machine)
    profile = load_profile(name_or_file)
    require_matching_profile(profile, machine)
    return profile


def require_matching_profile(profile: Profile, machine: Machine) -> None:
    """Raise EdgenasError unless `profile` matches `machine`."""
    if not profile.hardware.matches(machine):
        raise EdgenasError(
            f"The profile {profile.name} ({profile.description}) does not match this machine "
            f"({machine}). Latency must be measured on the device that it is reported for. "
            f"The profile that matches is {detect_profile(machine).name}."
        )


def _resolve_profile_path(name_or_file: str, base_directory: Path) -> Path:
    builtin_paths = list_builtin_profiles()
    path = builtin_paths.get(name_or_file, base_directory / Path(name_or_file).expanduser())
    if not path.is_file():
        raise EdgenasError(
            f"There is no profile {name_or_file!r}. Use one of {', '.join(builtin_paths)}, "
            "or the path of a TOML file."
        )
    return path


def _read_inherited_settings(path: Path, visited_paths: tuple[Path, ...]) -> dict[str, Any]:
    """Return the settings in `path`, merged over those of the profiles that it extends."""
    if path.resolve() in visited_paths:
        raise EdgenasError(f"The profile {path} extends itself. Remove the cycle in `extends`.")
    try:
        settings = tomli.loads(read_user_text(path, "profile"))
    except tomli.TOMLDecodeError as error:
        raise EdgenasError(f"The profile {path} is not valid TOML: {error}.") from error
    if "extends" not in settings:
        return settings
    parent = _resolve_profile_path(str(settings.pop("extends")), path.parent)
    return _merge_settings(
        _read_inherited_settings(parent, (*visited_paths, path.resolve())), settings
    )


def _merge_settings(base: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    return base | {
        key: _merge_settings(base[key], value)
        if isinstance(value, dict) and isinstance(base.get(key), dict)
        else value
        for key, value in overrides.items()
    }
