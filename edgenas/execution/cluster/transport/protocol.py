"""What a coordinator learns from a cluster. This module does not import Dask."""

from enum import Enum
from typing import Any, NamedTuple

METADATA_KEY = "edgenas"
"""The key of `WorkerInfo.metadata` in the scheduler's description of a worker."""


class WorkerInfo(NamedTuple):
    name: str
    resources: frozenset[str]
    metadata: dict[str, Any]
    """What the worker passed to `serve_requests`."""


class MessageKind(Enum):
    """The kinds of Message, each with the type of its value."""

    STARTED = "started"
    """The name of the worker that has started the request."""
    UPDATE = "update"
    """What the request passed to `Channel.send_update`."""
    ARTIFACT_REQUEST = "artifact request"
    """An ArtifactRequest, which the Connection answers itself."""
    RESULT = "result"
    """What the worker's handler returned."""
    ERROR = "error"
    """An EdgenasError."""
    LOST = "lost"
    """The name of the worker that died or left before the request finished."""


class ArtifactRequest(NamedTuple):
    worker_address: str
    digest: str


class Message(NamedTuple):
    key: str
    """The request's key, which `Connection.submit` returned."""
    kind: MessageKind
    value: Any

    @property
    def is_final(self) -> bool:
        return self.kind in (MessageKind.RESULT, MessageKind.ERROR, MessageKind.LOST)
