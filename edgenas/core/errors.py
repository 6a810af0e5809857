"""The exceptions whose messages are shown to users."""

import reprlib
from typing import TYPE_CHECKING

from edgenas.runner.errors import EdgenasError as EdgenasError

if TYPE_CHECKING:
    from pydantic import ValidationError

_MAX_REPORTED_ERRORS = 5


class InfeasibleModelError(EdgenasError):
    """A network cannot be trained or measured on this device. A search continues without it."""

    cause = "divergence"


class EngineBuildError(InfeasibleModelError):
    """TensorRT rejected a network, or crashed or timed out while building it."""

    cause = "build"


class DeviceStateError(EdgenasError):
    """The device is not in the state in which the run's latencies were measured."""


class ClusterConnectionError(EdgenasError):
    """A cluster's scheduler is no longer reachable."""


def format_validation_error(error: "ValidationError", *, as_options: bool = False) -> str:
    """Return pydantic's first errors on one line. `as_options` spells fields as --options."""
    details = error.errors()
    # pydantic drops an invalid item, and then also reports its sequence as too short.
    parents = {detail["loc"][:length] for detail in details for length in range(len(detail["loc"]))}
    details = [
        detail
        for detail in details
        if detail["type"] != "too_short" or detail["loc"] not in parents
    ]
    messages = []
    for detail in details[:_MAX_REPORTED_ERRORS]:
        location = ".".join(str(part) for part in detail["loc"])
        location = f"--{location.replace('_', '-')}" if as_options else location
        message = detail["msg"].removeprefix("Value error, ")
        if detail["type"] == "extra_forbidden":
            message = "there is no such setting"
        elif detail["type"] != "value_error" and isinstance(detail["input"], int | float | str):
            message += f", not {reprlib.repr(detail['input'])}"
        messages.append(f"{location}: {message}" if location else message)
    return "; ".join(messages)
