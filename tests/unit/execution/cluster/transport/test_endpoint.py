"""Parsing and validating a scheduler's address. No test here opens a connection."""

import pytest

from edgenas.core.errors import EdgenasError
from edgenas.execution.cluster.transport.endpoint import parse_endpoint


@pytest.mark.parametrize(
    ("address", "expected_url"),
    [
        ("localhost", "tcp://127.0.0.1:8786"),
        (" tcp://127.0.0.1:0/ ", "tcp://127.0.0.1:0"),
        ("[::1]:9", "tcp://[::1]:9"),
    ],
)
def test_parse_endpoint_accepts_loopback_without_tls(address, expected_url):
    assert parse_endpoint(address).url == expected_url


@pytest.mark.parametrize("address", ["0.0.0.0:8786", "192.0.2.1", "[::]:1", "board.invalid"])
def test_parse_endpoint_requires_tls_for_other_addresses(address):
    with pytest.raises(EdgenasError, match="requires mutual TLS"):
        parse_endpoint(address)


@pytest.mark.parametrize("address", ["localhost:port", "", "http://localhost", "localhost/path"])
def test_parse_endpoint_rejects_malformed_address(address):
    with pytest.raises(EdgenasError, match="HOST or HOST:PORT"):
        parse_endpoint(address)


def test_parse_endpoint_rejects_missing_certificates(tmp_path):
    with pytest.raises(EdgenasError, match=r"has no ca\.pem"):
        parse_endpoint("localhost", tmp_path)
    with pytest.raises(EdgenasError, match="requires --tls"):
        parse_endpoint("tls://localhost")
