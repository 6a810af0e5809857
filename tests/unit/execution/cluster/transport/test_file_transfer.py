"""Writing and verifying a received artifact."""

import pytest

from edgenas.core.errors import EdgenasError
from edgenas.execution.cluster.transport.file_transfer import (
    CHUNK_BYTES,
    FileChunk,
    IncomingTransfer,
    compute_digest,
    split_content,
)

CHUNKS = [FileChunk("a", b"one"), FileChunk("a", b"two")]


def test_verify_digest_rejects_a_truncated_transfer(tmp_path):
    transfer = IncomingTransfer(tmp_path, compute_digest(CHUNKS))
    transfer.write_chunk(CHUNKS[0])
    with pytest.raises(EdgenasError, match="truncated or corrupted"):
        transfer.verify_digest()
    transfer.write_chunk(CHUNKS[1])
    transfer.verify_digest()
    assert (tmp_path / "a").read_bytes() == b"onetwo"


def test_write_error_ends_the_transfer(tmp_path):
    transfer = IncomingTransfer(tmp_path / "missing", compute_digest(CHUNKS[:1]))
    transfer.write_chunk(CHUNKS[0])
    assert transfer.finished.is_set()
    with pytest.raises(EdgenasError, match="No such file"):
        transfer.verify_digest()


def test_write_chunk_uses_only_the_base_name(tmp_path):
    (directory := tmp_path / "entry").mkdir()
    IncomingTransfer(directory, "").write_chunk(FileChunk("../a", b"one"))
    assert sorted(tmp_path.rglob("*")) == [directory, directory / "a"]


def test_split_content_limits_the_chunk_size():
    chunks = split_content("a", bytes(CHUNK_BYTES + 1))
    assert [len(chunk.content) for chunk in chunks] == [CHUNK_BYTES, 1]
