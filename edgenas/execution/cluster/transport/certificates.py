"""Creating a cluster's TLS certificates."""

from datetime import datetime, timedelta, timezone
from pathlib import Path

from edgenas.core.errors import EdgenasError
from edgenas.core.options import PathLike
from edgenas.execution.cluster.transport.endpoint import (
    AUTHORITY_NAME,
    CERTIFICATE_NAME,
    KEY_NAME,
    require_cluster_extra,
)

_VALID_DAYS = 3650
# A board without a clock battery boots at the Unix epoch, and must still accept the certificate.
_VALID_FROM = datetime(1970, 1, 1, tzinfo=timezone.utc)


def create_certificates(output_directory: PathLike) -> Path:
    """Write one key for all members, and its self-signed certificate as the only authority.

    Returns `output_directory`, which must be new or empty, with ~ expanded.
    """
    require_cluster_extra("cryptography")
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    directory = Path(output_directory).expanduser()
    if directory.exists() and (not directory.is_dir() or any(directory.iterdir())):
        raise EdgenasError(
            f"{directory} exists and is not an empty directory, so nothing was written. Pass a "
            "new or empty directory."
        )
    key, pem = ec.generate_private_key(ec.SECP256R1()), serialization.Encoding.PEM
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "edgenas cluster")])
    certificate = x509.CertificateBuilder(
        issuer_name=name,
        subject_name=name,
        public_key=key.public_key(),
        serial_number=x509.random_serial_number(),
        not_valid_before=_VALID_FROM,
        not_valid_after=datetime.now(timezone.utc) + timedelta(_VALID_DAYS),
    ).sign(key, hashes.SHA256())
    files = {
        AUTHORITY_NAME: certificate.public_bytes(pem),
        CERTIFICATE_NAME: certificate.public_bytes(pem),
        KEY_NAME: key.private_bytes(
            pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        ),
    }
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    for file_name, content in files.items():
        (directory / file_name).touch(mode=0o600, exist_ok=False)
        (directory / file_name).write_bytes(content)
    return directory
