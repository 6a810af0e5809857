"""Creating a cluster's certificates."""

import pytest

from edgenas.core.errors import EdgenasError
from edgenas.execution.cluster.transport.certificates import create_certificates


def test_create_certificates_makes_the_key_private(tmp_path):
    directory = create_certificates(tmp_path / "tls")
    assert {path.name for path in directory.iterdir()} == {"ca.pem", "cert.pem", "key.pem"}
    assert (directory / "key.pem").stat().st_mode & 0o077 == 0


def test_create_certificates_does_not_overwrite(tmp_path):
    key = (create_certificates(tmp_path) / "key.pem").read_bytes()
    with pytest.raises(EdgenasError, match="is not an empty directory"):
        create_certificates(tmp_path)
    assert (tmp_path / "key.pem").read_bytes() == key
