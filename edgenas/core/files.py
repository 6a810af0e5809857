"""Writing JSON, reading users' text files, and locating the caches."""

import json
import os
from pathlib import Path
from typing import Any

import platformdirs

from edgenas.core.errors import EdgenasError
from edgenas.runner.atomic_write import write_atomically


def encode_json(value: Any, indent: int | None = 2) -> bytes:
    return (json.dumps(value, indent=indent) + "\n").encode()


def write_json(path: Path, value: Any, indent: int | None = 2) -> None:
    write_atomically(path, encode_json(value, indent))


def read_user_text(path: Path, description: str, max_mib: int = 1) -> str:
    """Read a UTF-8 file of at most `max_mib`. `description`, such as "profile", is for errors."""
    try:
        if path.stat().st_size > max_mib * 2**20:
            raise EdgenasError(
                f"{path} is over {max_mib} MiB, which is too large for a {description}."
            )
        return path.read_text("utf-8-sig")
    except OSError as error:
        raise EdgenasError(f"Cannot read the {description} {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise EdgenasError(
            f"The {description} {path} is not UTF-8 text. Save it as UTF-8."
        ) from error


def get_cache_directory(name: str) -> Path:
    """Create and return a cache's directory. It may hold users' images, so its mode is 0700."""
    root = Path(os.environ.get("EDGENAS_CACHE") or platformdirs.user_cache_dir("edgenas"))
    (root / name).mkdir(mode=0o700, parents=True, exist_ok=True)
    return root / name
