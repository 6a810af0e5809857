"""A scheduler's address and certificates. This module does not import Dask."""

import importlib.util
import ipaddress
from pathlib import Path
from urllib.parse import urlsplit

from edgenas.core.errors import EdgenasError
from edgenas.core.options import PathLike
from edgenas.core.records import Record

LOOPBACK_HOST, DEFAULT_PORT = "127.0.0.1", 8786
AUTHORITY_NAME, CERTIFICATE_NAME, KEY_NAME = "ca.pem", "cert.pem", "key.pem"


class Endpoint(Record):
    """Where a scheduler listens. A run stores this record."""

    host: str
    port: int
    tls: str | None = None
    """The directory of certificates."""

    @property
    def is_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return False

    @property
    def protocol(self) -> str:
        return "tls" if self.tls else "tcp"

    @property
    def url(self) -> str:
        return f"{self.protocol}://{self}"

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def parse_endpoint(address: str, tls: PathLike | None = None) -> Endpoint:
    """Return the validated endpoint of HOST or HOST:PORT, with the certificates in `tls`."""
    text = address.strip()
    try:
        parts = urlsplit(text if "://" in text else f"//{text}")
        host, port = parts.hostname, DEFAULT_PORT if parts.port is None else parts.port
        if not host or parts.scheme not in ("", "tcp", "tls") or parts.path.strip("/"):
            raise ValueError
    except ValueError:
        raise EdgenasError(
            f"A cluster's address must be HOST or HOST:PORT, not {address!r}."
        ) from None
    if parts.scheme == "tls" and tls is None:
        raise EdgenasError(f"{address} requires --tls with the cluster's certificate directory.")
    endpoint = Endpoint(
        host=LOOPBACK_HOST if host == "localhost" else host,
        port=port,
        tls=None if tls is None else str(Path(tls).expanduser().resolve()),
    )
    validate_endpoint(endpoint)
    return endpoint


def validate_endpoint(endpoint: Endpoint) -> None:
    """Raise EdgenasError if `endpoint` lacks the certificates that it needs, or Dask is missing.

    Anyone who can connect to a cluster can run code on it, so only loopback may be without TLS.
    """
    if endpoint.tls:
        for name in (AUTHORITY_NAME, CERTIFICATE_NAME, KEY_NAME):
            if not Path(endpoint.tls, name).is_file():
                raise EdgenasError(
                    f"--tls {endpoint.tls} has no {name}. Create the directory with `edgenas "
                    "cluster certificates DIRECTORY`."
                )
    elif not endpoint.is_loopback:
        raise EdgenasError(
            f"A cluster runs any code that it receives, so {endpoint.host}, which is not a "
            "loopback address, requires mutual TLS. Run `edgenas cluster certificates DIRECTORY`, "
            "and pass --tls DIRECTORY."
        )
    require_cluster_extra("distributed")


def require_cluster_extra(module_name: str) -> None:
    """Raise EdgenasError if the optional dependency `module_name` is not installed."""
    if importlib.util.find_spec(module_name) is None:
        raise EdgenasError(
            f"A cluster requires the optional package {module_name}. In edgenas's clone, run "
            "`pip install '.[cluster]'`."
        )
