"""Selecting a command's cluster."""

import subprocess
import sys

import pytest

from edgenas.core.errors import EdgenasError
from edgenas.execution.cluster.client import resolve_endpoint
from edgenas.execution.cluster.transport.certificates import create_certificates
from edgenas.execution.cluster.transport.endpoint import Endpoint

STORED = Endpoint(host="127.0.0.1", port=1234)


def test_resolve_endpoint_defaults_each_option_to_the_stored_endpoint(tmp_path):
    assert resolve_endpoint(None, None) is None
    assert resolve_endpoint("none", None, STORED) is None
    assert resolve_endpoint(None, None, STORED) == STORED
    tls = str(create_certificates(tmp_path).resolve())
    secure = resolve_endpoint(None, tls, STORED)
    assert secure == Endpoint(host="127.0.0.1", port=1234, tls=tls)
    assert resolve_endpoint("localhost:5", None, secure) == Endpoint(
        host="127.0.0.1", port=5, tls=tls
    )


@pytest.mark.parametrize(("cluster", "stored"), [(None, None), ("none", STORED)])
def test_resolve_endpoint_rejects_tls_without_a_cluster(cluster, stored):
    with pytest.raises(EdgenasError, match="--tls requires --cluster"):
        resolve_endpoint(cluster, "certificates", stored)


def test_client_imports_neither_torch_nor_dask():
    script = """
import sys, edgenas.execution.cluster.client
assert not {"torch", "dask", "distributed"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
