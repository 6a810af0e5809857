"""Reader for downsampled ImageNet (Chrabaszcz et al., 2017), in pickle or `.npz` format."""

import math
import pickle
import zipfile
import zlib
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from edgenas.core.errors import EdgenasError
from edgenas.data.array_dataset import ArrayDataset, Shard

_TRAIN_FILE_COUNT = 10
_CLASS_COUNT = 1000
_MAX_FILE_BYTES = 2 * 2**30
_ALLOWED_NUMPY_GLOBALS = {"_reconstruct", "ndarray", "dtype", "_frombuffer", "scalar"}
_READ_ERRORS = (
    OSError, pickle.UnpicklingError, zipfile.BadZipFile, zlib.error, AttributeError, EOFError,
    LookupError, MemoryError, OverflowError, TypeError, ValueError,
)  # fmt: skip


def open_imagenet32(root: str) -> ArrayDataset | None:
    """Return the ImageNet32 dataset in the directory `root`, or None if there is none.

    The files may be directly in `root`, or in the subdirectories that the archives extract to.
    """
    names = [("train", f"train_data_batch_{number}") for number in range(1, _TRAIN_FILE_COUNT + 1)]
    if _find_file(root, *names[0]) is None:
        return None
    files = []
    for archive, name in [*names, ("val", "val_data")]:
        if (file := _find_file(root, archive, name)) is None:
            raise EdgenasError(
                f"{root} contains some ImageNet32 files, but not {name}. Add the missing file."
            )
        files.append(file)
    return ArrayDataset(root, files, partial(read_shards, files))


def read_shards(files: list[Path]) -> Iterator[Shard]:
    """Yield one shard per file. The last file is the test split.

    Papers report results on ImageNet's validation images, so those images are the test split here.
    """
    for file in files:
        try:
            yield _read_shard(file, "test" if file == files[-1] else "train")
        except _READ_ERRORS as error:
            raise EdgenasError(
                f"{file} is not a valid ImageNet32 file: {error}. Download it again."
            ) from error


def _find_file(root: str, archive: str, name: str) -> Path | None:
    directories = ("", f"Imagenet32_{archive}_npz", f"Imagenet32_{archive}")
    paths = (
        Path(root, directory, name + suffix) for suffix in (".npz", "") for directory in directories
    )
    return next(filter(Path.is_file, paths), None)


def _read_shard(file: Path, split: str) -> Shard:
    if file.stat().st_size > _MAX_FILE_BYTES:
        raise ValueError("the file size exceeds the limit of 2 GiB")
    with file.open("rb") as stream:
        if file.suffix == ".npz":
            fields = np.load(stream, allow_pickle=False)
            if sum(member.file_size for member in fields.zip.infolist()) > _MAX_FILE_BYTES:
                raise ValueError("the uncompressed size exceeds the limit of 2 GiB")
        else:
            stored = _RestrictedUnpickler(stream, encoding="bytes").load()
            fields = {_decode_text(key): value for key, value in stored.items()}
        data, labels = (_build_array(fields[name]) for name in ("data", "labels"))
    if data.dtype != np.uint8 or data.shape != (len(labels), 3 * 32 * 32) or not len(labels):
        raise ValueError("'data' must have 3,072 bytes per label")
    if labels.dtype.kind not in "iu" or not 1 <= labels.min() <= labels.max() <= _CLASS_COUNT:
        raise ValueError(f"'labels' must be integers from 1 to {_CLASS_COUNT:,}")
    classes = [f"{number:04}" for number in range(1, _CLASS_COUNT + 1)]
    return Shard(split, data.reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1), labels - 1, classes)


class _RecordedCall:
    """Records a call in place of a NumPy callable, which a crafted pickle could misuse."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _RestrictedUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "numpy" and name in _ALLOWED_NUMPY_GLOBALS:
            return _RecordedCall
        if (module, name) == ("_codecs", "encode"):  # how Python 3 pickles bytes in protocol 2
            return lambda text, _: str(text).encode("latin-1")
        raise pickle.UnpicklingError(f"unpickling would run {module}.{name}")


def _build_array(value: Any) -> np.ndarray:
    """Return the array for an unpickled list or recorded NumPy call."""
    if not isinstance(value, _RecordedCall):
        return np.asarray(value)
    if hasattr(value, "state"):
        _, shape, dtype_call, is_fortran, content = value.state
    else:
        content, dtype_call, shape, order = value.arguments
        is_fortran = order == "F"
    dtype = np.dtype(_decode_text(dtype_call.arguments[0]))
    return np.frombuffer(content, dtype, math.prod(shape)).reshape(
        shape, order="F" if is_fortran else "C"
    )


def _decode_text(value: str | bytes) -> str:
    return value.decode() if isinstance(value, bytes) else value
